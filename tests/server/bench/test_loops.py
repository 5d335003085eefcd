import dataclasses
import itertools
import json
from pathlib import Path

import pytest

from lookup import LoadError
from lookup_server.bench.figures import rows
from lookup_server.bench.loops import answer_loops
from lookup_server.bench.record import read_results
from lookup_server.bench.report import verdict
from lookup_server.bench.tasks import user

RELEASED = Path(__file__).with_name("data") / "released_result.json"
SENTENCE = "The ferry leaves the harbour when the tide is high. "
FRUITS = ["apple", "pear", "plum", "fig", "lime", "date", "peach", "melon", "grape", "mango", "kiwi", "lemon"]
PROSE = "Boats wait outside until a pilot comes aboard, since sandbanks shift each winter and no chart keeps up. "
SHUFFLED = "".join(
    f"The {a} waits for the {b}. " for a, b in itertools.permutations(["tide", "pilot", "ferry", "wind"], 2)
)


def lines(form, values=range(1, 13)):
    return "".join(form.replace("@", str(each)) + "\n" for each in values)


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [
        pytest.param("Why?", PROSE + SENTENCE * 4 + SENTENCE[:17], id="a sentence, cut off by the limit"),
        pytest.param("Why?", SENTENCE * 5 + PROSE, id="one that it escapes"),
        pytest.param("Why?", (PROSE + SENTENCE) * 2, id="a paragraph twice"),
        pytest.param(f"Summarize: {PROSE}{SENTENCE}\n{'-' * 70}", SENTENCE * 5, id="a sentence of the prompt"),
        pytest.param("List some.", lines("@. Visit the old harbour."), id="a numbered list"),
        pytest.param(lines("total += cost", range(3)), lines("total += cost", range(20)), id="a copy that runs on"),
        pytest.param("Why?", PROSE + SHUFFLED, id="the same phrases in ever new orders"),
        pytest.param("Why?", "Well" + "!" * 128, id="a mark"),
        pytest.param("Why?", "ha" * 100, id="no spaces"),
        pytest.param("Why?", "Well." + "\n" * 128, id="blank lines"),
        pytest.param("Why?", "潮が満ちると船は港を出る。" * 10, id="Japanese"),
    ],
)
def test_an_answer_that_goes_round_in_circles_loops(prompt, answer):
    assert answer_loops(answer, [user(prompt)])


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [
        pytest.param("Why?", "", id="nothing"),
        pytest.param("Why?", "No, no, no, no. " + PROSE, id="emphasis"),
        pytest.param("A song?", PROSE + SENTENCE + PROSE[::-1] + SENTENCE + PROSE.upper() + SENTENCE, id="a refrain"),
        pytest.param("Copy: " + SHUFFLED, SHUFFLED.replace("tide", "spring tide"), id="shuffled phrases, edited"),
        pytest.param(lines("@", FRUITS), lines("Wash the @ well before it goes on the shelf.", FRUITS), id="a form"),
        pytest.param("Digits?", " ".join(str(7**150)), id="a table of digits"),
        pytest.param("Count.", ", ".join(map(str, range(100))), id="counting"),
        pytest.param("Copy: " + SENTENCE * 6, SENTENCE * 6, id="a copy"),
        pytest.param("Copy: " + SENTENCE * 9, SENTENCE * 4, id="a copy, cut off by the limit"),
        pytest.param(lines("x@ = load(file, @)"), lines("value@ = load(path, @)"), id="code, renamed"),
        pytest.param(lines("- [ ] Water plant @"), lines("- [x] Water plant @", range(1, 15)), id="a list, extended"),
        pytest.param(lines("0,0,0,0"), lines("| 0 | 0 | 0 | 0 |"), id="a table of equal rows, converted"),
        pytest.param(lines("@,open"), lines('{"ticket_number": @, "current_state": "open"},'), id="CSV as JSON"),
        pytest.param("Stock?", lines('{"kind": "fruit", "in_stock": true, "name": "@"},', FRUITS), id="new records"),
    ],
)
def test_repetition_with_a_reason_is_no_loop(prompt, answer):
    assert not answer_loops(answer, [user(prompt)])


def test_an_earlier_answer_can_be_copied_unless_it_looped():
    earlier = {"role": "assistant", "content": SENTENCE * 6}
    assert answer_loops(SENTENCE * 6, [user("Why?"), earlier, user("Again.")])
    assert not answer_loops(SENTENCE * 6, [user(SENTENCE * 6), earlier, user("Again.")])


def test_a_prompt_on_which_one_server_loops_is_reported_apart_for_all(bench, peer, tmp_path):
    def choose_answer(body):
        stuck.letter = SENTENCE if body["messages"][0]["content"].endswith("prompt 1") else "a"

    (file := tmp_path / "prompts.jsonl").write_text(lines('{"prompt": "prompt @"}', range(3)))
    sound = peer()
    stuck = peer(on_request=choose_answer)
    result = bench("--url", f"sound={sound.url}", "--url", f"stuck={stuck.url}", "--prompts", file, "--per-bucket", 3)
    saved = result.saved
    assert [row["prompts"] for row in saved["figures"]] == [2, 2] and len(saved["samples"]) == 6
    assert [row["prompts"] for row in saved["figures_of_loops"]] == [1, 1]
    assert [each["entrant"] for each in saved["samples"] if each["looping_answers"]] == ["stuck"]
    for line in ("LOOPS, left out", "looped: 1 of 3 prompts in all.", "DIFFERED in 1 of 3", "too few prompts"):
        assert line in result.stdout
    assert "2 prompts, without 1 that looped" in (tmp_path / "result.svg").read_text()
    assert len(read_results(tmp_path / "result.json").left_out) == 1


def test_a_run_of_nothing_but_loops_has_no_verdict_on_speed_and_no_chart(bench, peer, tmp_path):
    urls = [f"--url={name}={peer(letter=SENTENCE).url}" for name in "ab"]
    result = bench(*urls, "--bucket", "reasoning-heavy")
    assert result.saved["figures"] == [] and not (tmp_path / "result.svg").exists()
    assert "b against a" not in result.stdout and "1 of 1 prompts in reasoning-heavy" in result.stdout


def test_a_result_of_the_first_release_gives_the_figures_and_the_verdict_that_it_holds():
    saved = json.loads(RELEASED.read_text())
    results = read_results(RELEASED)
    assert json.loads(json.dumps([dataclasses.asdict(row) for row in rows(results)])) == saved["figures"]
    assert verdict(results, rows(results)) == saved["verdict"]


@pytest.mark.parametrize("text", ["", "[]", '{"format": "lookup bench", "version": 2}'])
def test_a_file_that_is_no_result_is_refused(tmp_path, text):
    (file := tmp_path / "other.json").write_text(text)
    with pytest.raises(LoadError, match="not a result"):
        read_results(file)
