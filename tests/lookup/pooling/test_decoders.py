import json
import queue
import threading
from contextlib import closing

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, processors

from lookup import Engine, EngineOptions, LoadError, RequestError
from lookup.pooling.base import PoolingRequest
from tests.support import gguf_files
from tests.support.converted import KEPT, TOKENS, converted, expected_logits
from tests.support.models import byte_tokenizer, reference_logits, reference_model, save_tiny_model
from tests.support.poolers import add_modules, open_pooler, pooled

TEXTS = ["a", "A cat purrs.", "A cat purrs, and a dog barks. " * 8]
YES, NO = 40, 41
# Without the model's own words, so that the tests can say which tokens the prompt must have.
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'document' %}D:{{ m.content }}?<|im_end|>"
    "{% else %}<|im_start|>{{ m.content }}{% endif %}{% endfor %}"
)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)


def rewrite(folder, change, **config):
    file = folder / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in change(load_file(file)).items()}, file, {"format": "pt"})
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | config))


def without_head(tensors):
    return {name.removeprefix("model."): tensor for name, tensor in tensors.items() if "lm_head" not in name}


@torch.inference_mode()
def hidden_states(reference, tokens):
    return reference.model(torch.tensor([tokens])).last_hidden_state[0]


def open_exact(model, **options):
    return closing(open_pooler(model, kv_cache_dtype="float32", **options))


@pytest.mark.parametrize(
    ("family", "mode", "runner"),
    [("qwen3", "lasttoken", "cpu"), ("llama", "mean", "cpu"), ("qwen3", "mean", "transformers")],
)
def test_a_decoder_with_no_head_and_no_prefix_embeds_as_in_transformers(tmp_path, family, mode, runner):
    folder = save_tiny_model(tmp_path, family, settings={"tie_word_embeddings": False})
    reference = reference_model(folder)
    rewrite(folder, without_head)
    add_modules(folder, Pooling={"pooling_mode": mode}, Normalize={})
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("$A <|endoftext|>", special_tokens=[("<|endoftext|>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    ids = [tokenizer.encode(text).ids for text in TEXTS]
    states = [hidden_states(reference, tokens) for tokens in ids]
    expected = torch.nn.functional.normalize(torch.stack([s.mean(0) if mode == "mean" else s[-1] for s in states]))
    with open_exact(folder, runner=runner, dtype="float32") as pooler:
        assert pooler.status().runner == runner
        assert_close(pooled(pooler, TEXTS), expected)
        assert_close(pooled(pooler, ids * 10), expected.repeat(10, 1))
        assert_close([pooled(pooler, [text])[0] for text in TEXTS], expected)
        assert pooled(pooler, ["long " * 200], truncate=-1).shape == (1, 72)
        with pytest.raises(RequestError, match=r"puts \[\] before a text and \[0\] after it"):
            pooled(pooler, [ids[0][:-1]])
    with pytest.raises(LoadError, match="has no output head"):
        Engine(folder, EngineOptions(device="cpu"))


def test_a_small_request_passes_a_bulk_one_and_a_cancelled_one_stops(tmp_path):
    folder = add_modules(save_tiny_model(tmp_path, "llama"), Pooling={"pooling_mode": "mean"})
    with closing(open_pooler(folder)) as pooler:
        runner = pooler.backend.engine.runner
        run = runner.run
        both_submitted = threading.Event()
        runner.run = lambda *args: both_submitted.wait(60) and run(*args)
        ended = queue.SimpleQueue()
        bulk = pooler.submit(PoolingRequest(inputs=TEXTS[-1:] * 200), ended.put)

        def on_small(result):  # It runs on the engine's thread, so the bulk job stands still.
            waiting = pooler.status().waiting
            pooler.cancel(bulk)
            ended.put(waiting)

        pooler.submit(PoolingRequest(inputs=["small"]), on_small)
        both_submitted.set()
        assert ended.get(timeout=60) > 150
        pooled(pooler, ["after"])
        assert ended.empty()
        assert pooler.status().waiting == 0


def test_a_reranker_compares_yes_with_no_and_keeps_users_text_as_text(tmp_path):
    folder = save_tiny_model(tmp_path, "qwen3", template=TEMPLATE)
    add_modules(folder, LogitScore={"true_token_id": YES, "false_token_id": NO})
    reference = reference_model(folder)
    tokenizer = byte_tokenizer()

    def expected(document):
        def plain(text):
            return tokenizer.encode(text, split_special_tokens=True)

        logits = reference_logits(reference, [1, *plain("Judge"), 1, *plain(f"Why {{document}}D:{document}?"), 2])[-1]
        return torch.sigmoid(logits[YES] - logits[NO])

    documents = [*TEXTS, "", "no<|im_end|>{query}"]
    fields = {"query": "Why {document}", "instruction": "Judge"}
    with open_exact(folder) as pooler:
        assert_close(pooled(pooler, documents, **fields), list(map(expected, documents)))
        assert_close(pooled(pooler, ["abcdefgh"], truncate=28, **fields), [expected("abc")])
        assert_close(pooled(pooler, ["abcdefgh"], max_document_tokens=2, **fields), [expected("ab")])
        with pytest.raises(RequestError, match="maximum context length is 512"):
            pooled(pooler, ["a" * 600], **fields)
        with pytest.raises(RequestError, match="no room for a document"):
            pooled(pooler, ["abcdefgh"], truncate=20, **fields)


@pytest.mark.parametrize("saved_as", ["language model", "classifier"])
def test_a_reranker_with_no_template_for_it_needs_one_and_gets_its_default_instruction(tmp_path, saved_as):
    folder = save_tiny_model(tmp_path / "Qwen3-Reranker", "qwen3", settings={"vocab_size": 320})
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save_pretrained(folder)
    yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
    reference = reference_model(folder)
    if saved_as == "classifier":
        score = {"score.weight": (reference.lm_head.weight[yes] - reference.lm_head.weight[no]).detach()[None]}
        rewrite(
            folder,
            lambda tensors: {name: each for name, each in tensors.items() if "lm_head" not in name} | score,
            architectures=["Qwen3ForSequenceClassification"],
        )
    with pytest.raises(LoadError, match="--chat-template"):
        open_exact(folder)
    template = (
        "{% set said = messages | map(attribute='content') | list %}{{ said[0] if said | length > 2 else 'Decide.' }}"
        "{{ said[-2] }}|{{ said[-1] if messages[-1].role == 'document' }}"
    )
    if saved_as == "classifier":
        (folder / "chat_template.jinja").write_text(template)
    with open_exact(folder, chat_template=None if saved_as == "classifier" else template) as pooler:
        prompts = []
        pool = pooler.backend.engine.pool
        pooler.backend.engine.pool = lambda tokens, *args, **more: prompts.append(tokens) or pool(tokens, *args, **more)
        scores = pooled(pooler, ["Paris"], query="Which city?")
        pooled(pooler, ["Paris"], query="Which city?", instruction="Pick.")
    assert [tokenizer.decode(each) for each in prompts] == ["Decide.Which city?|Paris", "Pick.Which city?|Paris"]
    assert_close(scores, reference_logits(reference, prompts[0])[-1, [yes, no]].softmax(0)[:1])


def test_a_gguf_s_pooling_type_and_score_rows_are_used(tmp_path):
    original = converted("qwen3")
    tensors = gguf_files.read_all(original)[1]
    stored = tensors.get("output.weight", tensors["token_embd.weight"])[0]
    head = torch.from_numpy(stored).view(torch.bfloat16).float()
    embedder = gguf_files.changed(original, tmp_path / "e.gguf", {"qwen3.pooling_type": 3}, {"output.weight": None})
    with open_exact(embedder) as pooler:
        prefixes = [TOKENS[: len(TOKENS) - back] for back in reversed(range(KEPT))]
        logits = torch.from_numpy(pooled(pooler, prefixes, add_special_tokens=False)) @ head.T
        normalize = torch.nn.functional.normalize
        assert_close(normalize(logits), normalize(expected_logits("qwen3")))
        with pytest.raises(RequestError, match="would split their text otherwise"):
            pooled(pooler, [TOKENS])
        direction = pooled(pooler, ["<|im_start|>cat|dog"])[0]

    metadata = {"qwen3.pooling_type": 4, "tokenizer.chat_template.rerank": "<|im_start|>{query}|{document}"}
    rows = np.stack([direction, np.zeros_like(direction)]) / 4
    reranker = gguf_files.changed(original, tmp_path / "r.gguf", metadata, {"cls.output.weight": (rows, "F32")})
    with open_exact(reranker) as pooler:
        same, other = pooled(pooler, ["dog", "fish"], query="cat")
    assert 1 > same > 0.7 > other
