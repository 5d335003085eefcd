"""What each kind of drafter computes, in fp32, for one sequence with no cache. It uses nothing of `lookup`.

The target, a draft model, the MTP layers and the assistants are transformers' own. DFlash, DSpark and EAGLE-3 are in
plain torch here, and `published_drafters.py` has stored what their authors' code gives.
"""

import copy
import functools
import json

import torch
from safetensors.torch import load_file
from torch.nn import functional
from transformers import AutoModel, AutoModelForCausalLM
from transformers.cache_utils import DFlashCache
from transformers.modeling_layers import MtpLayer, MtpModel

from tests.support.models import reference_model


@torch.inference_mode()
def reference_logits(pair, known_tokens, path=()):
    """The drafter's logits for the token after `known_tokens + path`, where `path` was guessed.

    The target has computed all of `known_tokens` but the last. There is an entry for each token of the target's
    vocabulary, which is -inf for a token that the drafter's head lacks.
    """
    return _reference(*pair).logits([*map(int, known_tokens)], [*map(int, path)])


@functools.cache
def _reference(target, drafter):
    if drafter is None:
        model_type = json.loads((target / "config.json").read_text())["model_type"]
        return {"glm4_moe": _GlmMtp, "nemotron_h": _NemotronMtp}.get(model_type, _Qwen35Mtp)(target)
    settings = json.loads((drafter / "config.json").read_text())
    if settings.get("model_type") == "muse_glimmer_assistant":
        return _MuseAssistant(target, drafter)
    if "assistant" in settings.get("model_type", ""):
        return _Assistant(target, drafter)
    if "block_size" in settings:
        return _Block(target, drafter, settings)
    return _Eagle3(target, drafter, settings) if "draft_vocab_size" in settings else _DraftModel(target, drafter)


class _Reference:
    def __init__(self, target):
        self.target = reference_model(target)
        self.decoder = self.target.get_decoder()
        self.vocab_size = self.decoder.config.vocab_size

    def run_target(self, tokens, **options):
        return self.decoder(torch.tensor([tokens]), use_cache=False, output_hidden_states=True, **options)

    def widened(self, logits, tokens):
        return torch.full((self.vocab_size,), -torch.inf).index_put((tokens,), logits)


class _DraftModel(_Reference):
    def __init__(self, target, drafter):
        super().__init__(target)
        self.model = reference_model(drafter)

    def logits(self, known, path):
        tokens = torch.tensor([known + path]).clamp(max=self.model.config.vocab_size - 1)
        logits = self.model(tokens, use_cache=False).logits[0, -1, : self.vocab_size]
        return self.widened(logits, torch.arange(len(logits)))


class _Mtp(_Reference):
    def logits(self, known, path):
        hidden = self.run_target(known[:-1]).last_hidden_state
        for guessed in range(len(path) + 1):
            embeddings = self.target.get_input_embeddings()(torch.tensor([known[1:] + path[:guessed]]))
            count = embeddings.shape[1]
            mask = torch.full((count, count), -torch.inf).triu(1)[None, None]
            output = self.run_head(embeddings, hidden, mask, torch.arange(count)[None])
            hidden = torch.cat([hidden, output[:, -1:]], 1)
        return self.target.lm_head(hidden[0, -1])

    def run_head(self, embeddings, hidden, mask, positions):
        return self.layer(embeddings, hidden, self.decoder.rotary_emb(hidden, positions), mask, positions, None)


class _Qwen35Mtp(_Mtp):
    def __init__(self, target):
        super().__init__(target)
        config = copy.deepcopy(self.decoder.config)
        config._attn_implementation = "eager"
        index = config.layer_types.index("full_attention")
        self.layer = MtpLayer(config, type(self.decoder.layers[index]), type(self.decoder.norm), index).float().eval()
        names = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "post_norm"}
        names["layers.0"] = "mtp_block"
        stored = load_file(target / "model.safetensors")
        state = {
            new + name.removeprefix(f"mtp.{old}"): tensor
            for name, tensor in stored.items()
            for old, new in names.items()
            if name.startswith(f"mtp.{old}.")
        }
        experts = "mtp_block.mlp.experts"
        if f"{experts}.0.up_proj.weight" in state:
            gate, up, down = (
                torch.stack([state.pop(f"{experts}.{each}.{part}_proj.weight") for each in range(config.num_experts)])
                for part in ("gate", "up", "down")
            )
            state |= {f"{experts}.gate_up_proj": torch.cat([gate, up], 1), f"{experts}.down_proj": down}
        self.layer.load_state_dict(state)


class _GlmMtp(_Mtp):
    def __init__(self, target):
        super().__init__(target)
        # transformers knows only the published models' numbers for this layer.
        self.target._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{len(self.decoder.layers)}.*"]
        self.layer = MtpModel.from_pretrained(self.target).float().eval().layers[0]


class _NemotronMtp(_Mtp):
    """transformers has the blocks, but skips the head. They are joined as NVIDIA's code in vLLM joins them."""

    def __init__(self, target):
        super().__init__(target)
        stored = load_file(target / "model.safetensors")
        self.weights = {name.removeprefix("mtp.layers."): x.float() for name, x in stored.items() if "mtp." in name}
        for part in ("up_proj", "down_proj"):
            experts = range(self.decoder.config.n_routed_experts)
            each = [self.weights[f"1.mixer.experts.{expert}.{part}.weight"] for expert in experts]
            self.weights[f"1.mixer.experts.{part}"] = torch.stack(each)
        self.blocks = copy.deepcopy(self.decoder.layers[1:3])
        self.blocks.load_state_dict({name: self.weights[name] for name in self.blocks.state_dict()})

    def run_head(self, embeddings, hidden, mask, positions):
        def norm(module, x):
            weight = self.weights[f"{module}.weight"]
            return functional.rms_norm(x, weight.shape, weight, self.decoder.config.layer_norm_epsilon)

        x = torch.cat([norm("0.enorm", embeddings), norm("0.hnorm", hidden)], -1) @ self.weights["0.eh_proj.weight"].T
        for block in self.blocks:
            x = block(x, attention_mask=mask, position_ids=positions)
        return norm("1.final_layernorm", x)


class _MuseAssistant(_Reference):
    """transformers only picks the best token, and so leaves out the target's scale and cap."""

    def __init__(self, target, drafter):
        super().__init__(target)
        self.model = AutoModel.from_pretrained(drafter, dtype=torch.float32).eval()

    def logits(self, known, path):
        config = self.model.config
        states = self.run_target(known[:-1]).hidden_states
        cache = DFlashCache(config=config)
        cache.set_previous_accepted_tokens(len(known) - 1)
        block = [known[-1], *[config.mask_token_id] * (config.block_size - 1)]
        hidden = self.model(
            noise_embeds=self.decoder.embed_tokens.weight[block][None],
            context_hidden_states=torch.cat([states[layer + 1] for layer in config.target_layer_ids], -1),
            cache=cache,
        ).last_hidden_state
        logits = self.target.lm_head(hidden[0, 1 + len(path)]) * self.decoder.config.output_multiplier
        cap = self.decoder.config.final_logit_softcapping
        return cap * torch.tanh(logits / cap)


class _Assistant(_Reference):
    def __init__(self, target, drafter):
        super().__init__(target)
        self.model = AutoModelForCausalLM.from_pretrained(drafter, dtype=torch.float32).eval()

    def logits(self, known, path, whole_head=True):
        computed = self.run_target(known[:-1], return_shared_kv_states=True)
        shared = {kind: computed.shared_kv_states[kind] for kind in ("full_attention", "sliding_attention")}
        kept = self.decoder.config.sliding_window - 1  # what the target's cache has left
        shared["sliding_attention"] = tuple(each[:, :, -kept:] for each in shared["sliding_attention"])
        hidden = computed.last_hidden_state[:, -1:]
        self.model.config.use_ordered_embeddings = not whole_head
        for token in [known[-1], *path]:
            output = self.model(
                inputs_embeds=torch.cat([self.decoder.embed_tokens(torch.tensor([[token]])), hidden], -1),
                position_ids=torch.tensor([[len(known) - 1]]),
                shared_kv_states=shared,
            )
            hidden = output.last_hidden_state
        return output.logits[0, 0]


class _PlainHead(_Reference):
    def __init__(self, target, drafter, settings):
        super().__init__(target)
        self.settings = settings | settings.get("transformer_layer_config", {}) | settings.get("dflash_config", {})
        stored = load_file(drafter / "model.safetensors")
        self.weights = {name.replace("midlayer", "layers.0"): tensor.float() for name, tensor in stored.items()}
        self.weights.setdefault("embed_tokens.weight", self.decoder.embed_tokens.weight)
        self.weights.setdefault("lm_head.weight", self.target.lm_head.weight)
        self.head_tokens = torch.arange(len(self.weights["lm_head.weight"])) + stored.get("d2t", 0)

    def linear(self, module, x):
        return functional.linear(x, self.weights[f"{module}.weight"], self.weights.get(f"{module}.bias"))

    def norm(self, module, x):
        """A norm that the checkpoint lacks does nothing."""
        weight = self.weights.get(f"{module}.weight")
        return x if weight is None else functional.rms_norm(x, weight.shape, weight, self.settings["rms_norm_eps"])

    def rotate(self, x, positions):
        """x is [head, position, dimension]."""
        half = x.shape[-1] // 2
        pairs = x.chunk(2, -1) if self.settings.get("rope_is_neox_style", True) else (x[..., ::2], x[..., 1::2])
        angles = positions[:, None] * self.settings["rope_theta"] ** -(torch.arange(half) / half)
        turned = torch.complex(*pairs) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], -1)

    def finish_layer(self, index, residual, inputs, causal):
        """`inputs` has every position. The last of them are those of `residual`."""
        layer = f"layers.{index}"

        def heads(part, x):
            y = self.linear(f"{layer}.self_attn.{part}_proj", x).unflatten(1, (-1, self.settings["head_dim"]))
            return self.norm(f"{layer}.self_attn.{part}_norm", y).transpose(0, 1)

        positions = torch.arange(len(inputs))
        own = positions[-len(residual) :]
        back = own[:, None] - positions
        visible = back < (self.settings["sliding_window"] if self.is_sliding(index) else len(inputs))
        mixed = functional.scaled_dot_product_attention(
            self.rotate(heads("q", inputs[own]), own),
            self.rotate(heads("k", inputs), positions),
            heads("v", inputs),
            visible & (back >= 0) if causal else visible,
            enable_gqa=True,
        )
        residual = residual + self.linear(f"{layer}.self_attn.o_proj", mixed.transpose(0, 1).flatten(1))
        x = self.norm(f"{layer}.post_attention_layernorm", residual)
        gated = functional.silu(self.linear(f"{layer}.mlp.gate_proj", x)) * self.linear(f"{layer}.mlp.up_proj", x)
        return residual + self.linear(f"{layer}.mlp.down_proj", gated)

    def is_sliding(self, index):
        return "layer_types" in self.settings and self.settings["layer_types"][index] == "sliding_attention"


class _Block(_PlainHead):
    def logits(self, known, path):
        settings = self.settings
        taps = settings.get("aux_hidden_state_layer_ids") or [layer + 1 for layer in settings["target_layer_ids"]]
        states = self.run_target(known[:-1]).hidden_states
        context = self.norm("hidden_norm", self.linear("fc", torch.cat([states[tap][0] for tap in taps], -1)))
        block = [known[-1], *[settings["mask_token_id"]] * (settings["block_size"] - 1)]
        x = self.weights["embed_tokens.weight"][block] * settings.get("input_embedding_scale", 1)
        for index in range(settings["num_hidden_layers"]):
            inputs = torch.cat([context, self.norm(f"layers.{index}.input_layernorm", x)])
            causal = self.is_sliding(index) and not settings.get("sliding_window_non_causal")
            x = self.finish_layer(index, x, inputs, causal)
        hidden = self.norm("norm", x)[len(path) + (0 if settings.get("sample_from_anchor") else 1)]
        logits = self.linear("lm_head", hidden) * settings.get("output_multiplier", 1)
        if cap := settings.get("final_logit_softcapping"):
            logits = cap * torch.tanh(logits / cap)
        if settings.get("markov_rank"):
            previous = self.weights["markov_head.markov_w1.weight"][(known + path)[-1]]
            if settings["markov_head_type"] == "gated":
                previous = previous * self.linear("markov_head.gate_proj", torch.cat([hidden, previous])).sigmoid()
            logits = logits + self.linear("markov_head.markov_w2", previous)
        return self.widened(logits, self.head_tokens)


class _Eagle3(_PlainHead):
    def logits(self, known, path):
        settings = self.settings
        depth = len(self.decoder.layers)
        taps = settings.get("eagle_aux_hidden_state_layer_ids") or [2, depth // 2, depth - 3]
        unnormed = []
        with self.decoder.norm.register_forward_pre_hook(lambda _, inputs: unnormed.extend(inputs)):
            states = [*self.run_target(known[:-1]).hidden_states[:-1], *unnormed]
        tapped = torch.cat([self.norm(f"fc_norm.{n}", states[tap][0]) for n, tap in enumerate(taps)], -1)
        hidden = self.linear("fc", self.norm("input_norm", tapped))
        for guessed in range(len(path) + 1):
            embeddings = self.weights["embed_tokens.weight"][known[1:] + path[:guessed]]
            normed = self.norm("layers.0.hidden_norm", hidden)
            inputs = torch.cat([self.norm("layers.0.input_layernorm", embeddings), normed], -1)
            x = self.finish_layer(0, normed if settings.get("norm_before_residual") else hidden, inputs, causal=True)
            for index in range(1, settings["num_hidden_layers"]):
                x = self.finish_layer(index, x, self.norm(f"layers.{index}.input_layernorm", x), causal=True)
            output = self.norm("norm", x[-1:])
            hidden = torch.cat([hidden, output if settings.get("norm_output") else x[-1:]])
        return self.widened(self.linear("lm_head", output[0]), self.head_tokens)
