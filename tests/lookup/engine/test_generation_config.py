"""Every key of a model's generation config is honoured, or refused, or can't change an answer."""

import json
import shutil
from types import SimpleNamespace

import pytest
from transformers import GenerationConfig

from lookup import EngineOptions, LoadError, RequestError
from lookup.engine import builder, generation_config
from tests.support.answers import MODES, NARROW, REPETITIVE, Pending, answer, params
from tests.support.models import EOS, VOCAB_SIZE


@pytest.fixture
def start_with(start_engine, tiny, tmp_path):
    def start(config, **options):
        folder = shutil.copytree(tiny(), tmp_path / "model", dirs_exist_ok=True)
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": EOS, **config}))
        return start_engine(folder, **options)

    return start


@pytest.fixture
def read(tmp_path):
    def read(config, gguf=False, **options):
        path = tmp_path / "model.gguf" if gguf else tmp_path
        checkpoint = SimpleNamespace(name="model", path=path, generation_config=config, eos_ids=[EOS])
        return generation_config.read_settings(checkpoint, EngineOptions(**options))

    return read


@pytest.mark.parametrize("runner", ["cpu", "transformers"])
def test_suppressed_tokens_are_never_sampled(engine, start_with, runner):
    suppressing = start_with({"suppress_tokens": [10, 12, VOCAB_SIZE + 7], "bad_words_ids": [[13]]}, runner=runner)
    for settings in ({}, {"temperature": 1.5, "seed": 1, "top_k": 5}):
        expected = answer(engine, REPETITIVE, logit_bias=NARROW | {10: -100, 12: -100, 13: -100}, **settings).ids
        for mode in MODES:
            ids = answer(suppressing, REPETITIVE, mode, logit_bias=NARROW | {12: 100}, **settings).ids
            assert not {10, 12, 13} & set(ids)
            assert runner != "cpu" or ids == expected
    likeliest = answer(engine, REPETITIVE).ids[0]
    assert likeliest not in answer(start_with({"suppress_tokens": [likeliest]}, runner=runner), REPETITIVE).ids


def test_suppression_holds_at_the_start_and_within_a_grammar(engine, start_with):
    a, b, c = engine.encode("abc")
    suppressing = start_with({"suppress_tokens": [a], "begin_suppress_tokens": [b]}, generation_config="vllm")
    settings = {"logit_bias": {a: 90, b: 60, c: 30}, "max_tokens": 6}
    for mode in MODES:
        grammars = [None, "start: /[a-c]{6}/", 'start: "ab" /[a-c]{4}/']
        requests = [Pending(suppressing, [b] * 150, params(mode, n=2, grammar=g, **settings)) for g in grammars]
        texts = [choice.text for request in requests for choice in request.choices()]
        assert texts == ["cbbbbb"] * 4 + ["abbbbb"] * 2  # A grammar that allows nothing else wins.


def test_the_models_lengths_are_defaults(start_with):
    engine = start_with({"max_new_tokens": 30, "max_length": 20, "min_new_tokens": 4, "min_length": 99})
    for mode in MODES:
        assert [len(answer(engine, REPETITIVE, mode, max_tokens=limit).ids) for limit in (None, 35, 2)] == [30, 35, 2]
        ending = {"logit_bias": {EOS: 100}, "ignore_eos": False}
        assert [len(answer(engine, REPETITIVE, mode, min_tokens=n, **ending).ids) for n in (0, 2)] == [5, 3]
    with pytest.raises(RequestError, match="min_tokens is 31, but the answer is limited to 30"):
        answer(engine, REPETITIVE, max_tokens=None, min_tokens=31)


def test_the_least_length_includes_the_prompt(start_with):
    engine = start_with({"min_length": 6})
    lengths = [len(answer(engine, [5] * size, logit_bias={EOS: 100}, ignore_eos=False).ids) for size in (2, 9)]
    assert lengths == [5, 1]


def test_stop_strings_end_an_answer_even_where_they_are_special_tokens(engine, start_with):
    a, b, special = engine.encode("ab<|im_start|>")
    stopping = start_with({"stop_strings": ["aaa", "<|im_start|>"]})
    for mode in MODES:
        results = [answer(stopping, [a] * 9, mode, logit_bias={t: 100}, ignore_eos=False) for t in (a, special)]
        assert [(len(each.ids), each.text, each.finish_reason) for each in results] == [
            (3, "", "stop"),
            (1, "", "stop"),
        ]
        assert results[0].summary.stop_string is None
        assert answer(stopping, [a], mode, logit_bias={b: 100}, stop="bb", ignore_eos=False).summary.stop_string == "bb"
        assert answer(stopping, [a], mode, logit_bias={a: 100}).text == "a" * 40


def test_biases_and_penalties_are_defaults(engine, start_with):
    penalties = {"presence_penalty": 1.5, "frequency_penalty": 0.3, "repeat_last_n": 8}
    biased = start_with({"sequence_bias": [[[token], bias] for token, bias in NARROW.items()], **penalties})
    for mode in MODES:
        assert answer(biased, REPETITIVE, mode).ids == answer(engine, REPETITIVE, logit_bias=NARROW, **penalties).ids
    neutral = {"presence_penalty": 0, "frequency_penalty": 0, "logit_bias": dict.fromkeys(NARROW, 0)}
    assert answer(biased, REPETITIVE, **neutral).ids == answer(engine, REPETITIVE).ids


def test_refusals_come_together_before_the_weights_load_and_their_remedy_works(engine, start_with, monkeypatch):
    config = {"num_beams": 4, "top_p": 7, "max_new_tokens": 3, "repetition_penalty": 9}
    with monkeypatch.context() as patch:
        patch.setattr(builder, "load_runner", lambda *_: pytest.fail("The weights were loaded."))
        with pytest.raises(LoadError, match=r"num_beams is 4.*top_p must be.*--generation-config vllm"):
            start_with(config)
    remedied = start_with(config, generation_config="vllm")
    assert answer(remedied, REPETITIVE).ids == answer(engine, REPETITIVE).ids
    assert answer(remedied, REPETITIVE, max_tokens=None, logit_bias={EOS: 100}, ignore_eos=False).ids == [EOS]


def test_a_model_that_may_say_nothing_is_refused(start_with):
    with pytest.raises(LoadError, match="suppresses every token"):
        start_with({"suppress_tokens": list(range(VOCAB_SIZE))})


@pytest.mark.parametrize("key", sorted(vars(GenerationConfig())))
def test_each_key_of_transformers_is_honoured_or_refused_or_harmless(read, key):
    honoured = key in generation_config._Reader(None).honoured
    harmless = key.startswith(generation_config.HARMLESS)
    assert honoured + (key in generation_config.UNSUPPORTED) + harmless == 1
    assert read({key: None}) == read({})
    if harmless:
        assert read({key: 3}) == read({})
    else:
        with pytest.raises(LoadError, match=key):
            read({key: {"odd": 3}})


def test_transformers_own_defaults_are_not_refused(read):
    settings = read(GenerationConfig._get_default_generation_params())
    assert (settings.max_new_tokens, settings.sampling["temperature"], settings.sampling["top_k"]) == (None, 0, 50)


@pytest.mark.parametrize(
    "config",
    [
        {"no_repeat_ngram_size": 3},
        {"typical_p": 0.9},
        {"forced_eos_token_id": 0},
        {"token_healing": True},
        {"bad_words_ids": [[5, 6]]},
        {"sequence_bias": [[[5, 6], 1.0]]},
        {"sequence_bias": [[[5], float("nan")]]},
        {"temperature": -1},
        {"top_k": "many"},
        {"do_sample": "no"},
        {"max_new_tokens": 0},
        {"stop_strings": [""]},
        {"xtc_probability": 0.5},
        {"mirostat": 2},
        {"samplers": ["temperature", "top_k"]},
    ],
    ids=str,
)
@pytest.mark.parametrize("gguf", [False, True])
def test_what_cannot_be_followed_is_refused_by_name(read, config, gguf):
    with pytest.raises(LoadError, match=f"{next(iter(config))}.*--generation-config vllm"):
        read(config, gguf)
    assert read(config, gguf, generation_config="vllm") == read({})


@pytest.mark.parametrize("value", [7, ["7"], [-1], [True]], ids=str)
def test_wrong_suppressed_tokens_have_no_remedy_but_the_file(read, value):
    with pytest.raises(LoadError, match=r"suppress_tokens must be a list of token ids.*Correct the file"):
        read({"suppress_tokens": value}, generation_config="vllm")


def test_an_unknown_key_is_refused_only_where_some_program_would_follow_it(read, monkeypatch):
    assert read({"chat_format": "chatml", "mirostat_tau": 5, "xtc_probability": 0}) == read({})
    with pytest.raises(LoadError, match="top_z"):
        read({"top_z": 0.5}, gguf=True)
    monkeypatch.setattr(generation_config, "GenerationConfig", lambda: SimpleNamespace(top_z=None))
    with pytest.raises(LoadError, match="top_z"):
        read({"top_z": 0.5})


def test_ordinary_variations_are_read_and_the_operator_has_the_last_word(read):
    config = {"top_k": 40.0, "temperature": 5, "do_sample": False, "stop_strings": "END", "bad_words_ids": [[EOS], [9]]}
    settings = read({**config, "sequence_bias": [[[8], float("-inf")]]}, sampling_defaults={"temperature": 0.7})
    assert (settings.sampling["top_k"], settings.sampling["temperature"]) == (40, 0.7)
    assert (settings.stop_strings, settings.suppress_tokens) == (("END",), {8, 9})


def test_the_models_window_does_not_apply_to_the_operators_penalty(read):
    config = {"repetition_penalty": 1.1, "repeat_last_n": 64}
    operators = [{}, {"repetition_penalty": 1.2}, {"repetition_penalty": 1.2, "repeat_last_n": 8}]
    assert [read(config, sampling_defaults=each).sampling["repeat_last_n"] for each in operators] == [64, None, 8]
