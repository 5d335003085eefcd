from dataclasses import replace
from xml.etree import ElementTree

import pytest

from lookup_server.bench.chart import draw_chart
from lookup_server.bench.figures import rows
from lookup_server.bench.report import print_report, verdict
from lookup_server.bench.results import Part, Results, Sample

SVG = "{http://www.w3.org/2000/svg}"


def sample(entrant, prompt, seconds, tokens=100, **changes):
    counts = {"prompt_tokens": 200, "cached_tokens": 0, "decode_steps": 50, "draft_tokens": 200, "accepted_tokens": 50}
    times = {"first_token_seconds": 1, "total_seconds": 1 + seconds, "decode_seconds": seconds}
    whose = (Part.FIRST_TURNS, "edit", str(prompt), entrant, "digest", ["text"])
    return replace(Sample(*whose, tokens + 1, "usage", True, decode_tokens=tokens, **times, **counts), **changes)


def results_of(*samples, names=("off", "auto")):
    entrants = [{"name": name, "is_lookup": True, "body": {"model": "owner/model"}} for name in names]
    return Results(entrants, samples=list(samples), complete=True)


def race_of(auto_seconds):
    return results_of(
        *(each for n, s in enumerate(auto_seconds) for each in (sample("off", n, 10), sample("auto", n, s)))
    )


def test_the_figures_pool_tokens_and_time_and_the_spread_is_that_of_single_prompts():
    off, auto = rows(race_of([2, 5, 8]))
    assert (off.decode_tokens_per_second, auto.decode_tokens_per_second, off.decode_speedup) == (10, 20, None)
    assert (auto.decode_speedup.ratio, auto.decode_speedup.lowest, auto.decode_speedup.highest) == (2, 1.25, 5)
    assert auto.total_speedup.ratio == pytest.approx(33 / 18)
    assert (auto.acceptance, auto.tokens_per_step, auto.identical, auto.compared) == (0.25, 2, 3, 3)


def test_only_prompts_that_both_answered_are_compared_and_other_parts_stay_apart():
    results = race_of([5])
    results.samples += [sample("auto", "alone", 0.1), sample("auto", 0, 0.1, part=Part.WARM)]
    _, cold, warm = rows(results)
    assert (cold.decode_speedup.ratio, cold.compared, warm.part, warm.decode_speedup) == (2, 1, Part.WARM, None)


@pytest.mark.parametrize(
    ("seconds", "judgement"),
    [
        ([5, 6, 7], "faster (1.67x"),
        ([12, 13, 14], "slower (0.77x"),
        ([4, 12, 11, 9], "no clear difference (1.11x"),
        ([9.9, 9.9, 9.9], "no clear difference"),
        ([2, 2], "too few prompts to tell"),
    ],
)
def test_the_verdict_claims_only_what_the_spread_supports(seconds, judgement):
    results = race_of(seconds)
    assert verdict(results, rows(results))[1].startswith(f"  edit: {judgement}")


def test_answers_that_differ_are_reported_unless_their_prompts_did_too():
    results = results_of(
        *(sample("off", n, 1) for n in range(3)),
        sample("auto", 0, 1),
        sample("auto", 1, 1, texts=["other"]),
        sample("auto", 2, 1, texts=["other"], digest="other"),
    )
    assert "The answers of auto and off DIFFERED in 1 of 2." in verdict(results, rows(results))


def test_bars_are_in_proportion_and_names_stay_text(capsys):
    name = "<script>&[bold]$x^$"
    bucket = "[/x]\x1b[2J"
    results = results_of(sample("off", 0, 10, group=bucket), sample(name, 0, 4, group=bucket), names=("off", name))
    root = ElementTree.fromstring(draw_chart(results, rows(results)))
    corners = [path.get("d").split() for path in root.iter(f"{SVG}path") if path.get("clip-path")]
    slow, fast = (float(words[4]) - float(words[1]) for words in corners)
    assert fast / slow == pytest.approx(2.5, rel=0.01)
    assert {name, "10.0", "25.0 (2.50\N{MULTIPLICATION SIGN})"} <= {text.text for text in root.iter(f"{SVG}text")}
    print_report(results, rows(results))
    shown = capsys.readouterr().out
    assert name in shown and "[/x]" in shown and "\x1b[2J" not in shown


def test_a_fast_loop_moves_neither_the_figures_nor_the_verdict():
    results = race_of([10, 10, 10])
    results.samples += [sample("off", "loop", 10), sample("auto", "loop", 1, looping_answers=1)]
    assert rows(results) == rows(race_of([10, 10, 10]))
    assert verdict(results, rows(results))[1].startswith("  edit: no clear difference (1.00x")
    assert rows(results, loops=True)[1].decode_speedup.ratio == 10


@pytest.mark.parametrize(("looping", "kept"), [(2, True), (3, False)])
def test_a_wave_is_left_out_when_over_a_quarter_of_it_loops(looping, kept):
    wave = sample("off", 0, 1, part=Part.CONCURRENCY, texts=["text"] * 8, looping_answers=looping)
    assert bool(rows(results_of(wave))) == kept
