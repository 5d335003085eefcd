import json
from contextlib import closing

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from lookup import LoadError, RequestError
from lookup.models.download import fetch
from lookup.pooling.loading import task_of
from lookup.progress import silent
from tests.support import gguf_files
from tests.support.poolers import (
    E5,
    MARCO,
    MINILM,
    PIECES,
    POSITIONS,
    WIDTH,
    add_modules,
    open_pooler,
    pooled,
    save_tiny_encoder,
)

TEXTS = ["A cat purrs.", "A dog barks.", "", "  Ünïcode: 猫 [SEP] 🙂\r\n", "Berlin has 3.5 million people. " * 6]
LETTERS = ["a cat", "a dog", "", "The quick brown fox jumps over the lazy dog", "far too long " * 20]
QUERY = "How many people live in Berlin?"


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name", "limit"), [(MINILM, 256), (E5, 512)])
def test_published_embedders_match_sentence_transformers_alone_and_in_a_batch(name, limit):
    folder = fetch(name, silent)
    texts = [*TEXTS, "Far too long. " * 200] if name == MINILM else TEXTS
    expected = SentenceTransformer(str(folder), device="cpu").encode(texts)
    with closing(open_pooler(folder, threads=2)) as pooler:
        assert (pooler.status().max_model_len, pooler.status().dimensions) == (limit, 384)
        assert_close(pooled(pooler, texts, truncate=-1), expected)
        assert_close([pooled(pooler, [text], truncate=-1)[0] for text in texts], expected)


def test_a_published_cross_encoder_matches_sentence_transformers_alone_and_in_a_batch():
    folder = fetch(MARCO, silent)
    expected = CrossEncoder(str(folder), device="cpu").predict([(QUERY, text) for text in TEXTS])
    with closing(open_pooler(folder, threads=2)) as pooler:
        assert_close(pooled(pooler, TEXTS, query=QUERY), expected)
        assert_close([pooled(pooler, [text], query=QUERY)[0] for text in TEXTS], expected)


@pytest.mark.parametrize(
    ("kind", "modes", "runner"),
    [
        ("bert", "cls", "auto"),
        ("bert", ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"), "auto"),
        ("bert", "mean", "transformers"),
        ("xlm-roberta", "mean", "auto"),
        ("mpnet", "lasttoken", "auto"),
    ],
)
def test_the_modules_and_prompts_that_sentence_transformers_saves_are_applied(tmp_path, kind, modes, runner):
    body = modules.Transformer(str(save_tiny_encoder(tmp_path / "body", kind)), max_seq_length=50)
    pooling = modules.Pooling(WIDTH, modes, include_prompt=modes == "cls")
    dense = modules.Dense(pooling.get_embedding_dimension(), 20)
    reference = SentenceTransformer(
        modules=[body, pooling, dense, modules.LayerNorm(20), modules.Normalize()],
        prompts={"query": "ask ", "document": "doc "},
        default_prompt_name="document",
        device="cpu",
    )
    reference.save(str(tmp_path / "saved"), create_model_card=False)
    with closing(open_pooler(tmp_path / "saved", runner=runner)) as pooler:
        assert_close(pooled(pooler, LETTERS, truncate=-1), reference.encode(LETTERS))
        expected = reference.encode(LETTERS, prompt_name="query", truncate_dim=8, normalize_embeddings=True)
        assert_close(pooled(pooler, LETTERS, truncate=-1, prompt_name="Query", dimensions=8), expected)


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta", "electra"])
def test_cross_encoders_cut_a_long_pair_as_transformers_does(tmp_path, kind):
    folder = save_tiny_encoder(tmp_path, kind, labels=1)
    reference = CrossEncoder(str(folder), device="cpu", max_length=40)
    documents = [text for text in LETTERS if text]
    with closing(open_pooler(folder, max_model_len=40)) as pooler:
        for query in ("cat", "a query that is much longer than half of the room"):
            expected = reference.predict([(query, text) for text in documents])
            assert_close(pooled(pooler, documents, query=query, truncate=-1), expected)
        with pytest.raises(RequestError, match=r"input\[3\] has at least \d+ tokens with the query"):
            pooled(pooler, ["a", "b", "c", LETTERS[-1]], query="cat")


def test_the_limit_leaves_out_the_positions_that_roberta_skips(tmp_path):
    with closing(open_pooler(save_tiny_encoder(tmp_path, "roberta"))) as pooler:
        assert pooler.status().max_model_len == POSITIONS - 2
        assert pooled(pooler, LETTERS[-1:], truncate=-1).shape == (1, WIDTH)
    with pytest.raises(LoadError, match="has a context of 62 tokens"):
        open_pooler(tmp_path, max_model_len=POSITIONS)


def test_a_bert_gguf_gives_what_its_original_does(tmp_path):
    folder = add_modules(save_tiny_encoder(tmp_path / "bert"), Pooling={"pooling_mode": "cls"}, Normalize={})
    renamed = {
        "embeddings.word_embeddings": "token_embd",
        "embeddings.position_embeddings": "position_embd",
        "embeddings.token_type_embeddings": "token_types",
        "embeddings.LayerNorm": "token_embd_norm",
        "encoder.layer": "blk",
        "attention.self.query": "attn_q",
        "attention.self.key": "attn_k",
        "attention.self.value": "attn_v",
        "attention.output.dense": "attn_output",
        "attention.output.LayerNorm": "attn_output_norm",
        "intermediate.dense": "ffn_up",
        "output.dense": "ffn_down",
        "output.LayerNorm": "layer_output_norm",
    }
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        for old, new in renamed.items():
            name = name.replace(old, new)
        tensors[name] = None if name.startswith("pooler") else (tensor.numpy(), "F32")
    metadata = {
        "general.architecture": "bert",
        "bert.block_count": 2,
        "bert.attention.head_count": 4,
        "bert.attention.layer_norm_epsilon": 1e-12,
        "bert.pooling_type": 2,
        "tokenizer.ggml.model": "bert",
        "tokenizer.ggml.tokens": PIECES[:4] + [each[2:] or f"▁{each}" for each in PIECES[4:]],
        "tokenizer.ggml.token_type": [3] * 4 + [1] * 52,
        "tokenizer.ggml.unknown_token_id": 0,
        "tokenizer.ggml.bos_token_id": 2,
        "tokenizer.ggml.seperator_token_id": 3,
    }
    file = gguf_files.write(tmp_path / "bert.gguf", metadata, tensors)
    with closing(open_pooler(folder)) as original, closing(open_pooler(file)) as converted:
        assert_close(pooled(converted, LETTERS, truncate=-1), pooled(original, LETTERS, truncate=-1))
    other = gguf_files.write(tmp_path / "t5.gguf", metadata | {"tokenizer.ggml.model": "t5"}, tensors)
    with pytest.raises(LoadError, match="only for BERT embedders with a WordPiece tokenizer"):
        open_pooler(other)


@pytest.mark.parametrize(
    ("later", "message"),
    [
        ({"Pooling": {}, "LSTM": {}}, "the module 'LSTM', which is not implemented"),
        ({"SpladePooling": {}}, "has no Pooling module"),
        ({"Pooling": {"pooling_mode": "median"}}, 'pooling_mode is "median"'),
        ({"Pooling": {}, "Dense": {}}, "Can't read the weights of 2_Dense"),
    ],
)
def test_a_module_that_is_not_applied_is_refused_by_name(tmp_path, later, message):
    with pytest.raises(LoadError, match=message):
        open_pooler(add_modules(save_tiny_encoder(tmp_path), **later))


def test_weights_that_are_missing_or_not_a_reranker_s_are_refused(tmp_path):
    with pytest.raises(LoadError, match="a classifier with 3 labels"):
        open_pooler(save_tiny_encoder(tmp_path / "labels", labels=3))
    file = save_tiny_encoder(tmp_path / "headless", labels=1) / "model.safetensors"
    save_file({name: torch.clone(each) for name, each in load_file(file).items() if "classifier" not in name}, file)
    with pytest.raises(LoadError, match=r"classifier\.bias is missing"):
        open_pooler(file.parent)


@pytest.mark.parametrize(
    ("name", "config", "task"),
    [
        ("Qwen3-0.6B", {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}, "generate"),
        ("Qwen3-Reranker-0.6B", {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}, "rerank"),
        ("rerankers/chat", {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}, "generate"),
        ("bare", {"model_type": "llama", "architectures": ["LlamaModel"]}, "generate"),
        ("plain", {"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "embed"),
    ],
)
def test_a_model_s_task_is_told_from_its_files(tmp_path, name, config, task):
    folder = tmp_path / name
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config), "utf-8-sig")
    assert task_of(str(folder), folder) == task


def test_a_lone_surrogate_is_refused_by_its_place(tmp_path):
    with closing(open_pooler(save_tiny_encoder(tmp_path, labels=1))) as pooler:
        with pytest.raises(RequestError, match=r"input\[1\] holds a lone surrogate"):
            pooled(pooler, ["café", "caf\udce9"], query="a")
        with pytest.raises(RequestError, match="query holds a lone surrogate"):
            pooled(pooler, ["a"], query="caf\udce9")
