import json
import re
import subprocess
import sys

import pytest

from lookup import RequestError
from lookup.runners.cpu.runner import CpuRunner
from tests.support.answers import MODES, Pending, answer, params

SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green"]}, "count": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["colour", "count"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}
JSON = f"start: %json {json.dumps(SCHEMA)}"
EXAMPLE = '{"colour":"red","count":7} {"colour":"blue"}'


@pytest.mark.parametrize("settings", [{}, {"temperature": 1.5, "seed": 1}, {"min_tokens": 50}])
def test_an_answer_follows_its_grammar_and_is_the_same_in_every_mode(engine, settings):
    results = [answer(engine, engine.encode(EXAMPLE), m, grammar=JSON, max_tokens=60, **settings) for m in MODES]
    assert len({tuple(result.ids) for result in results}) == 1 and results[0].finish_reason == "stop"
    assert json.loads(results[0].text)["colour"] in ("red", "green")
    assert results[1].summary.accepted_tokens > 0


@pytest.mark.parametrize("mode", MODES)
def test_a_grammar_may_name_ordinary_tokens_by_id(engine, mode):
    grammar = "start: " + " ".join(f"<[{token}]>" for token in engine.encode("one two one three"))
    assert answer(engine, [5], mode, grammar=grammar).text == "one two one three"


def test_each_choice_has_its_own_place_in_the_grammar(engine):
    choices = Pending(engine, [5], params("classic", grammar="start: /[a-f]{6}/", n=4, temperature=2, seed=0)).choices()
    assert all(re.fullmatch("[a-f]{6}", choice.text) for choice in choices)
    assert len({choice.text for choice in choices}) > 1


@pytest.mark.parametrize("mode", ["classic", "auto"])
def test_forbidden_drafts_never_reach_the_model(start_engine, monkeypatch, mode):
    engine = start_engine()
    compute = CpuRunner.logits
    decoded = []
    prompt = engine.encode("aaXbbXabXbaX")

    def recording(runner, batch):
        decoded.extend(batch.tokens[batch.positions >= len(prompt)].tolist())
        return compute(runner, batch)

    monkeypatch.setattr(CpuRunner, "logits", recording)
    assert answer(engine, prompt, mode, grammar="start: /[ab]{30}/").summary.draft_tokens > 0
    assert set(engine.decode(decoded)) <= {"a", "b"}


@pytest.mark.parametrize(
    "grammar", ["start: (", 'start: %json {"type": "array", "uniqueItems": true}', "\ud800"], ids=ascii
)
def test_a_bad_grammar_is_refused(engine, grammar):
    with pytest.raises(RequestError, match="grammar"):
        answer(engine, [5], grammar=grammar)


def test_a_deep_grammar_overflows_no_stack_of_a_plain_engine(tiny):
    program = f"""
from lookup import Engine, EngineOptions, SamplingParams
rules = "".join(f'r{{n}}: r{{n + 1}} "b"\\n' for n in range(5000))
with Engine({str(tiny())!r}, EngineOptions(device="cpu")) as engine:
    params = SamplingParams(max_tokens=3, grammar=f'start: r0\\n{{rules}}r5000: "a"')
    print("".join(output.text for output in engine.generate([5], params)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "abb\n"
