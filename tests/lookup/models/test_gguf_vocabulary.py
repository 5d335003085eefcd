import json
from pathlib import Path

import gguf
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
from lookup.text.infill import infill
from lookup.text.tokenizer import Tokenizer
from tests.support import gguf_files
from tests.support.answers import Answer, params
from tests.support.converted import converted
from tests.support.models import SMOL

BYTES = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}


def header(tokens, architecture="llama", metadata=None, **settings):
    """`tokens` has each piece's type."""
    settings = {"model": "gpt2", "pre": "gpt-2", "tokens": list(tokens), "token_type": list(tokens.values())} | settings
    stated = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    return Header((Path("m.gguf"),), {"general.architecture": architecture, **stated, **(metadata or {})}, {})


def test_a_real_vocabulary_gives_the_ids_of_its_tokenizer_json(pytestconfig):
    file = fetch(SMOL, silent, weights=False) / "tokenizer.json"
    original = tokenizers.Tokenizer.from_file(str(file))
    model = json.loads(file.read_bytes())["model"]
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
        ("mistral3", "tekken-num3", "camel|Case|'S|_| |1|234|.\n/|x"),
        ("llama", "minicpm5", "camelCase|'S|__|123|4|.\n|/x"),
        ("llama", "deepseek-llm", "camelCase|'|S|__|1234|.|\n|/|x"),
        ("llama", "seed-coder", "camelCase|'S|_| |1|2|3|4|.|\n|/x"),
        ("llama", "viking", "camelCase'S|_| |1|2|3|4|.\n|/x"),
        ("llama", "deepseek-v3", "camelCase|'S|__|123|4|.\n|/x"),
        ("qwen3", "kormo", "camelCase|'S|_| |1|2|3|4|.\n|/x"),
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
    tokens = dict.fromkeys(["</s>", *pieces], CONTROL) | {"<b>": NORMAL}
    stated = {"general.sampling.temp": 0.60000002, "general.sampling.top_k": 20}
    found = generation_config(header(tokens, metadata=stated, eos_token_id=0))
    assert found == {**DEFAULTS, "eos_token_id": ends, "temperature": 0.6, "top_k": 20}


@pytest.mark.parametrize(("kind", "ends"), [(CONTROL, [0, 1, 2, 3, 4, 5]), (USER_DEFINED, [0, 1, 2, 3, 4])])
def test_answers_end_where_they_do_in_llama_cpp_but_not_at_an_html_tag(kind, ends):
    tokens = {"<|file_sep|>": USER_DEFINED, "<|repo_name|>": CONTROL, "<|fim_pad|>": CONTROL, "<eos>": NORMAL}
    tokens |= {"<next>": CONTROL, "</s>": kind, "<|fim_prefix|>": CONTROL}
    assert generation_config(header(tokens, fim_sep_token_id=4))["eos_token_id"] == ends


def test_control_tokens_that_are_typed_as_normal_are_control_tokens():
    tokens = dict.fromkeys([*BYTES, "<start_of_turn>", "<end_of_turn>", "<think>", "<b>"], NORMAL)
    file = header(tokens, metadata={"tokenizer.chat_template": "<think>"}, padding_token_id=BYTES.index("b"))
    tokenizer = build_tokenizer(file)
    ids = tokenizer.encode("<start_of_turn><think><b><end_of_turn>")
    assert ids == [256, 258, *map(BYTES.index, "<b>"), 257]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "<think><b>"
    assert generation_config(file)["eos_token_id"] == [257]
    # A corpus file holds a hash of these.
    assert list(json.loads(tokenizer.backend_tokenizer.to_str())["model"]["vocab"]) == list(tokens)


def renamed(tmp_path, pieces, **settings):
    """A tiny model's file, with other names for some of its normal tokens."""
    original = converted("llama3")
    tokens, types = gguf_files.read_all(original)[0]["tokenizer.ggml.tokens"]
    tokens = [pieces.get(token, piece) for token, piece in enumerate(tokens)]
    metadata = {f"tokenizer.ggml.{key}": value for key, value in {"tokens": (tokens, types), **settings}.items()}
    return gguf_files.changed(original, tmp_path / "m.gguf", metadata)


def test_a_model_stops_at_those_tokens_and_never_samples_a_suppressed_one(start_engine, tmp_path):
    engine = start_engine(renamed(tmp_path, {250: "<end_of_turn>", 251: "<|file_sep|>"}, suppress_tokens=[40, 9999]))
    for mode in ("off", "auto"):
        results = {}
        for token in (250, 251, 40):
            asked = params(mode, max_tokens=5, ignore_eos=False, logit_bias={token: 100})
            results[token] = Answer(list(engine.generate(engine.encode("Hi"), asked))).ids
        assert results[250] == [250] and results[251] == [251] and 40 not in results[40]


def test_a_file_can_name_its_infill_tokens(tmp_path):
    pieces = {250: "<before>", 251: "<after>", 252: "<between>"}
    file = renamed(tmp_path, pieces, fim_pre_token_id=250, suffix_token_id=251, fim_mid_token_id=252)
    tokenizer = Tokenizer("tiny", file, 100)
    assert tokenizer.decode(infill(tokenizer, "a", "b").prompt).endswith("<before>a<after>b<between>")


def test_the_file_can_ask_for_an_end_token_and_for_composed_text():
    tokens = dict.fromkeys(BYTES, NORMAL) | {"</s>": CONTROL}
    tokenizer = build_tokenizer(header(tokens, eos_token_id=256, add_eos_token=True, **{"normalizer.nfc": True}))
    assert tokenizer.decode(tokenizer.encode("e\N{COMBINING ACUTE ACCENT}")) == "é</s>"


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({}, {}),
        ({"temp": -1.0, "min_p": 0.0}, {"temperature": 0.0, "min_p": 0.0}),
        ({"penalty_repeat": 1.1}, {"repetition_penalty": 1.1, "repeat_last_n": 64}),
        ({"penalty_repeat": 1.1, "penalty_last_n": -1}, {"repetition_penalty": 1.1, "repeat_last_n": -1}),
        ({"penalty_repeat": 1.0, "penalty_last_n": 8, "mirostat": 0, "mirostat_tau": 5.0, "xtc_threshold": 0.1}, {}),
        ({"mirostat": 2, "mirostat_eta": 0.1}, {"mirostat": 2, "mirostat_eta": 0.1}),
        ({"xtc_probability": 0.5, "newer": 3}, {"xtc_probability": 0.5, "newer": 3}),
        ({"sequence": "penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature"}, {}),
        ({"sequence": "top-k;temp", "penalty_repeat": 1.1}, {"top_p": 1.0, "min_p": 0.0}),
        ({"sequence": "min_p;top_p;top_k;temperature"}, {"samplers": ["min_p", "top_p", "top_k", "temperature"]}),
    ],
)
def test_sampling_keys_mean_what_they_do_to_llama_server(stated, expected):
    metadata = {f"general.sampling.{key}": value for key, value in stated.items()}
    assert generation_config(header({"a": NORMAL}, metadata=metadata)) == {"eos_token_id": [], **DEFAULTS, **expected}


def keys_of(group, prefix):
    return [key for key in vars(group).values() if isinstance(key, str) and key.startswith(prefix)]


def test_every_sampling_key_of_the_gguf_package_reaches_the_generation_config():
    keys = keys_of(gguf.Keys.General, "general.sampling.")
    stated = dict.fromkeys(keys, 2) | {gguf.Keys.General.SAMPLING_SEQUENCE: "temp;penalties;top_k;top_p;min_p"}
    whole = generation_config(header({"a": NORMAL}, metadata=stated))
    assert len(keys) >= 12
    for key in keys:
        others = {other: value for other, value in stated.items() if other != key}
        assert generation_config(header({"a": NORMAL}, metadata=others)) != whole, key


def test_every_tokenizer_key_of_the_gguf_package_is_known_and_any_other_is_refused():
    from lookup.models.gguf.tokenizer_keys import READ, WITHOUT_EFFECT

    keys = {key.removeprefix("tokenizer.") for key in keys_of(gguf.Keys.Tokenizer, "tokenizer.")}
    assert len(keys) > 30 and keys - READ - WITHOUT_EFFECT == {"chat_template.{name}"}
    tokens = dict.fromkeys(BYTES, NORMAL)
    with pytest.raises(LoadError, match=r"'tokenizer.ggml.normalizer.lowercase', which is not implemented"):
        build_tokenizer(header(tokens, **{"normalizer.lowercase": True}))
    assert build_tokenizer(header(tokens, add_padding_token=False)).encode("a") == [BYTES.index("a")]
