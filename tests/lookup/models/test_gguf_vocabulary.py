import json
from pathlib import Path

import pytest
import tokenizers

from lookup import LoadError
from lookup.models.download import fetch
from lookup.models.gguf.header import Header
from lookup.models.gguf.splitting import SPLITTINGS
from lookup.models.gguf.vocabulary import (
    BYTE,
    CONTROL,
    NORMAL,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    build_tokenizer,
    generation_config,
)
from lookup.progress import silent
from tests.support.models import SMOL

BYTES = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())


def header(tokens, architecture="llama", metadata=None, **settings):
    """`tokens` has each piece's type."""
    settings = {"model": "gpt2", "pre": "gpt-2", "tokens": list(tokens), "token_type": list(tokens.values())} | settings
    stated = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    return Header((Path("m.gguf"),), {"general.architecture": architecture, **stated, **(metadata or {})}, {})


def test_a_real_vocabulary_gives_the_ids_of_its_tokenizer_json(pytestconfig):
    file = fetch(SMOL, silent, weights=False) / "tokenizer.json"
    original, model = tokenizers.Tokenizer.from_file(str(file)), json.loads(file.read_bytes())["model"]
    pieces = sorted(model["vocab"], key=model["vocab"].get)
    types = {
        piece: CONTROL if token in original.get_added_tokens_decoder() else NORMAL for token, piece in enumerate(pieces)
    }
    ours = build_tokenizer(header(types, pre="smollm", merges=model["merges"]))
    text = (pytestconfig.rootpath / "README.md").read_text() + "I'LL pay   120 €\r\n\n 日本語<|im_end|> 🙂"
    assert ours.encode(text) == original.encode(text).ids
    assert ours.decode(ours.encode(text)) == text


@pytest.mark.parametrize(
    ("architecture", "name", "words"),
    [
        ("llama", "llama-bpe", "camelCase|'S|_| |123|4|.\n|/x"),
        ("qwen2", "qwen2", "camelCase|'S|_| |1|2|3|4|.\n|/x"),
        ("mistral3", "tekken", "camel|Case|'S|_| |1|2|3|4|.\n/|x"),
        ("gpt-oss", "gpt-4o", "camel|Case'S|_| |123|4|.\n/|x"),
        ("llama", "refact", "camelCase|'|S|_ |1|2|3|4|.|\n|/|x"),
        ("granitemoe", "refact", "camelCase|'|S|_| 1234|.|\n|/|x"),
    ],
)
def test_text_is_cut_into_words_by_the_named_rule(architecture, name, words):
    tokenizer = build_tokenizer(header(dict.fromkeys(BYTES, NORMAL), architecture, pre=name)).backend_tokenizer
    text = "camelCase'S  1234.\n/x"
    cuts = tokenizer.pre_tokenizer.pre_tokenize_str(text)
    assert "|".join(text[start:stop] for _, (start, stop) in cuts) == words.replace("_", " ")


def test_every_rule_keeps_the_text_and_an_unknown_one_is_refused():
    for name in SPLITTINGS:
        tokenizer = build_tokenizer(header(dict.fromkeys(BYTES, NORMAL), pre=name))
        assert tokenizer.decode(tokenizer.encode("Één 12 日本\n")) == "Één 12 日本\n"
    with pytest.raises(LoadError, match="a rule that is not known here, 'new'"):
        build_tokenizer(header(dict.fromkeys(BYTES, NORMAL), pre="new"))


def test_added_tokens_keep_their_ids_across_gaps_and_only_control_tokens_are_special():
    tokens = dict.fromkeys(BYTES, NORMAL) | {
        "<s>": CONTROL,
        "[PAD257]": UNUSED,
        "<think>": USER_DEFINED,
        "[PAD259]": UNUSED,
    }
    templates = {"tokenizer.chat_template": "plain", "tokenizer.chat_template.tool_use": "tools"}
    tokenizer = build_tokenizer(header(tokens, metadata=templates, bos_token_id=256, add_bos_token=True))
    assert (tokenizer.encode("<think><s>"), len(tokenizer)) == ([256, 258, 256], 259)
    assert tokenizer.decode([256, 258], skip_special_tokens=True) == "<think>"
    assert [tokenizer.get_chat_template(tools=tools) for tools in (None, [{}])] == ["plain", "tools"]


@pytest.mark.parametrize(
    ("control", "settings", "pieces"),
    [
        ("</s>", {}, "<s> ▁a bc <0xC3> <0xA9> </s> ▁a b ▁a"),
        ("[INST]", {}, "<s> ▁a bc <0xC3> <0xA9> [INST] ab ▁a"),
        ("</s>", {"add_space_prefix": False}, "<s> a bc <0xC3> <0xA9> </s> ab ▁a"),
    ],
)
def test_sentencepiece_joins_the_best_scoring_pair_first(control, settings, pieces):
    scores = {"bc": -1.0, "▁a": -2.0, "ab": -3.0, **dict.fromkeys("▁abc", -9.0)}
    tokens = {"<unk>": UNKNOWN, "<s>": CONTROL, control: CONTROL, "<0xC3>": BYTE, "<0xA9>": BYTE}
    tokens |= dict.fromkeys(reversed(scores), NORMAL)
    stated = {"model": "llama", "scores": [scores.get(piece, 0.0) for piece in tokens], "bos_token_id": 1, **settings}
    tokenizer = build_tokenizer(header(tokens, **stated))
    assert tokenizer.convert_ids_to_tokens(tokenizer.encode(f"abcé{control}ab a")) == pieces.split()
    assert tokenizer.decode(tokenizer.encode("abcé a"), skip_special_tokens=True) == "abcé a"


@pytest.mark.parametrize(
    ("pieces", "ends"),
    [(["<|eot_id|>", "<|eom_id|>", "<|x|>"], [0, 1, 2]), (["<|end|>"], [0, 1]), (["<|end|>", "<|return|>"], [0, 2])],
)
def test_stop_tokens_and_sampling_defaults_come_from_the_file(pieces, ends):
    tokens = dict.fromkeys(["</s>", *pieces], CONTROL) | {"<eos>": NORMAL}
    stated = {"general.sampling.temp": 0.60000002, "general.sampling.top_k": 20}
    found = generation_config(header(tokens, metadata=stated, eos_token_id=0))
    assert found == {"eos_token_id": ends, "temperature": 0.6, "top_k": 20}
