import pytest

from lookup import Speculation
from lookup.offline.replay import Recording, modelled_costs, replay
from lookup.offline.rival_rules import PEERS
from tests.support.answers import REPETITIVE, answer

RUN = list(range(100, 160))


def draft(name, prompt, earlier_answers=()):
    rule = PEERS[name]()
    for earlier in earlier_answers:
        rule.start([1])
        rule.accept(earlier)
        rule.finish()
    rule.start(prompt)
    return rule.draft()


@pytest.mark.parametrize(
    ("name", "prompt", "expected"),
    [
        ("original", [2, 3, 50, 1, 2, 3, *RUN, 1, 2, 3, 60, 1, 2, 3], RUN[:10]),
        ("transformers", [2, 3, *RUN, 1, 2, 3, 60, 1, 2, 3], RUN[:10]),
        ("qualia", [1, 2, 3, 50, 1, 2, 3, *RUN, 1, 2, 3], RUN[:8]),
        ("vllm", RUN + RUN[:5], RUN[5:10]),
        ("vllm", RUN + RUN[:4], []),
        ("llama.cpp-simple", RUN + RUN[:12], RUN[12:]),
        ("llama.cpp-simple", RUN + RUN[:11], []),
        ("sam-decoding", RUN + RUN[:6], RUN[6:46]),
        ("suffix-decoding", RUN + RUN[:7], RUN[7:14]),
        ("suffix-decoding", [1, 50, 1, 60, 1, 60, 1, 70, 1], [60]),
        ("llama.cpp-cache", RUN + RUN[:3], RUN[3:19]),
        ("llama.cpp-cache", RUN + RUN[:2], []),
        ("sglang", RUN + RUN[:2], RUN[2:14]),
    ],
)
def test_each_rule_drafts_what_its_description_says(name, prompt, expected):
    assert draft(name, prompt).tokens.tolist() == expected


def test_rules_with_a_memory_draft_from_earlier_answers():
    assert draft("suffix-decoding", RUN[:3], [RUN]).tokens.tolist() == RUN[3:6]
    assert draft("llama.cpp-cache", RUN[:3], [RUN]).tokens.tolist() == []
    assert draft("llama.cpp-cache", RUN[:3], [RUN, RUN]).tokens.tolist() == RUN[3:19]
    tree = draft("sglang", [5], [[5, 6, 7], [5, 6, 8]])
    assert sorted(tree.tokens[tree.depths == 2].tolist()) == [7, 8]


def test_a_replay_counts_what_the_engine_does(engine):
    bias = dict.fromkeys(range(10, 15), 8)
    real = answer(engine, REPETITIVE, speculation=Speculation(mode="classic"), logit_bias=bias, max_tokens=120)
    [score] = replay(PEERS["original"](), [Recording("all", REPETITIVE, real.ids)], modelled_costs("gpu")).values()
    summary = real.summary
    assert (score.steps, score.drafted, score.accepted) == (
        summary.decode_steps,
        summary.draft_tokens,
        summary.accepted_tokens,
    )
    assert 0 < score.accepted < score.drafted and score.cost == pytest.approx(score.steps + score.drafted / 250)
