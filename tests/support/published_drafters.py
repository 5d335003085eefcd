"""The logits that the authors' own code gives for the tiny DFlash, DSpark and EAGLE-3 drafters.

They are in tests/data/drafters/logits.npz. To make them again, with the packages dflash 0.1.0 and speculators 0.9.0:

    python -m tests.support.published_drafters
"""

import json
import tempfile

import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from tests.support.converted_drafters import FOLDER
from tests.support.drafters import BLOCK_SIZE, save_tiny_pair
from tests.support.models import WINDOW, reference_model

_TOKENS = np.random.RandomState(0).randint(3, 259, 32).tolist()
DEPTH = 3  # Logits are stored for a path of no guessed tokens, of one, and of two.
# How many tokens are known. In training, `speculators` starts every node's window where the first node's starts.
# We slide it, as `dflash` does, so the two agree only while the whole context is in the window.
PUBLISHED = dict.fromkeys(("DFlash", "sliding DFlash", "DSpark", "gated DSpark"), 20)
PUBLISHED |= dict.fromkeys(("EAGLE-3", "original EAGLE-3", "normed EAGLE-3"), 20)
PUBLISHED["speculators DFlash"] = WINDOW - BLOCK_SIZE + 1


def known_and_guessed(kind):
    known = PUBLISHED[kind]
    return _TOKENS[:known], _TOKENS[known : known + DEPTH - 1]


def published_logits(kind):
    """[depth, a row of the drafter's head]"""
    with np.load(FOLDER / "logits.npz") as stored:
        return torch.from_numpy(stored[kind])


def _from_dflash(target, folder, tokens, known):
    from dflash.model import DFlashDraftModel, extract_context_feature

    model = DFlashDraftModel(AutoConfig.from_pretrained(folder)).eval()
    model.load_state_dict(load_file(folder / "model.safetensors"))
    states = target(tokens[:, : known - 1], output_hidden_states=True).hidden_states
    block = torch.tensor([[tokens[0, known - 1], *[model.mask_token_id] * (model.block_size - 1)]])
    hidden = model(
        position_ids=torch.arange(known - 1 + model.block_size)[None],
        noise_embedding=target.model.embed_tokens(block) * model.config.dflash_config.get("input_embedding_scale", 1),
        target_hidden=extract_context_feature(states, model.target_layer_ids),
    )
    return model.compute_logits(hidden, target.lm_head)[0, 1 : 1 + DEPTH]


def _speculator(target, folder, settings):
    import speculators

    name = {"dflash": "DFlash", "dspark": "DSpark", "eagle3": "Eagle3"}[settings["speculators_model_type"]]
    config = getattr(speculators, f"{name}SpeculatorConfig")(**settings)
    config.transformer_layer_config._attn_implementation = "eager"
    model = getattr(speculators, f"{name}DraftModel")(config).eval()
    weights = {"embed_tokens.weight": target.model.embed_tokens.weight, "lm_head.weight": target.lm_head.weight}
    weights |= {key.replace("midlayer", "layers.0"): x for key, x in load_file(folder / "model.safetensors").items()}
    missing, surplus = model.load_state_dict(weights, strict=False)
    assert not surplus and all(key.startswith("verifier") for key in missing), (missing, surplus)
    return model


def _block_from_speculators(target, folder, settings, tokens, known):
    """Its only forward pass is that of training, so the logits are taken from what it hands to its loss."""
    import importlib
    from unittest import mock

    model = _speculator(target, folder, settings)
    states = target(tokens, output_hidden_states=True).hidden_states
    core = importlib.import_module(type(model).__module__)
    with mock.patch.object(core, "compute_metrics", return_value=(None, None)) as loss:
        model(
            hidden_states=torch.cat([states[tap] for tap in model.target_layer_ids], -1),
            input_ids=tokens,
            loss_mask=(torch.arange(tokens.shape[1]) == known - 1)[None],
            verifier_last_hidden_states=states[-1],
            document_ids=torch.zeros_like(tokens),
            max_anchors=1,
        )
    first = 0 if model.config.sample_from_anchor else 1
    return loss.call_args.args[0][0, first : first + DEPTH]


def _eagle3_from_speculators(target, folder, settings, tokens, known):
    """Step n of training has, at each position, the logits after a path of n tokens."""
    depth = target.config.num_hidden_layers
    if "speculators_model_type" not in settings:
        own = {"speculators_model_type": "eagle3", "draft_vocab_size": settings["draft_vocab_size"]}
        settings = own | {"transformer_layer_config": settings}
    model = _speculator(target, folder, settings)
    states = target(tokens[:, :-1], output_hidden_states=True).hidden_states
    logits = []
    model.lm_head.register_forward_hook(lambda module, inputs, output: logits.append(output[0, known - 2]))
    model(
        hidden_states=torch.cat([states[tap] for tap in model.target_layer_ids or (2, depth // 2, depth - 3)], -1),
        input_ids=tokens[:, 1:],
        document_ids=torch.zeros_like(tokens[:, 1:]),
        ttt_steps=DEPTH,
    )
    return torch.stack(logits)


@torch.no_grad()
def store_all():
    logits = {}
    tokens = torch.tensor([_TOKENS])
    for kind, known in PUBLISHED.items():
        with tempfile.TemporaryDirectory() as folder:
            pair = save_tiny_pair(folder, kind)
            target = reference_model(pair.target)
            settings = json.loads((pair.drafter / "config.json").read_text())
            if "dflash_config" in settings:
                logits[kind] = _from_dflash(target, pair.drafter, tokens, known)
            else:
                compute = _eagle3_from_speculators if "EAGLE" in kind else _block_from_speculators
                logits[kind] = compute(target, pair.drafter, settings, tokens, known)
    np.savez(FOLDER / "logits.npz", **{kind: each.numpy() for kind, each in logits.items()})


if __name__ == "__main__":
    store_all()
