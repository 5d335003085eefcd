import json
import re

import pytest
from typer.testing import CliRunner

from lookup import LoadError
from lookup.offline.rival_rules import PEERS
from lookup_server.cli.main import app
from tests.support.asking import create
from tests.support.servers import serving

POEM = "Gulls wheel above the quay at dawn, and nets lie drying in the sun."


def lookup(*args):
    return CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False, env={"COLUMNS": "200"}).output


def tokens_per_step(output, drafter):
    return float(re.search(rf" {re.escape(drafter)} +\S +([\d.]+)", output)[1])


def test_a_corpus_is_built_merged_inspected_and_replayed_with(tiny, tmp_path):
    (text := tmp_path / "poem.txt").write_text(POEM)
    built = lookup("corpus", "build", text, "-o", tmp_path / "one", "--model", tiny())
    assert "Tokenizing" in built and re.search(rf"tokens +{len(POEM)}\n", built)
    lookup("corpus", "merge", tmp_path / "one", tmp_path / "one", "--output", tmp_path / "two")
    assert re.search(rf"tokens +{2 * len(POEM)}\n +documents +2\n", lookup("corpus", "stats", tmp_path / "two"))

    (chats := tmp_path / "chats.jsonl").write_text(json.dumps({"prompt": "Write.", "answer": POEM}))
    replay = ("replay", chats, "--model", tiny(), "--drafter", "Auto", "--cost", "GPU")
    assert (
        tokens_per_step(lookup(*replay), "auto")
        < 2
        < tokens_per_step(lookup(*replay, "--corpus", tmp_path / "two"), "auto")
    )


def test_a_corpus_and_a_replay_take_an_encoding(tiny, tmp_path):
    (chats := tmp_path / "chats.jsonl").write_bytes('{"prompt": "Hi", "answer": "café"}'.encode("cp1252"))
    build = ("corpus", "build", chats, "-o", tmp_path / "one", "--model", tiny())
    replay = ("replay", chats, "--model", tiny(), "--drafter", "vllm")
    for command in (build, replay):
        with pytest.raises(LoadError, match=r"chats.jsonl, line 1: the byte 0xE9"):
            lookup(*command)
    assert re.search(r"tokens +7\n", lookup(*build, "--encoding", "cp1252"))
    assert tokens_per_step(lookup(*replay, "--encoding", "cp1252"), "vllm") == 1


def test_replay_scores_every_drafter_by_bucket(tiny, tmp_path):
    messages = [{"role": "user", "content": f"Repeat: {POEM}"}, {"role": "assistant", "content": POEM}]
    (chats := tmp_path / "chats.jsonl").write_text(json.dumps({"bucket": "[bold]copy", "messages": messages}))
    output = lookup("replay", chats, "--model", tiny())
    assert "[bold]copy" in output and all(tokens_per_step(output, name) > 2 for name in ("auto", *PEERS))


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ('\n{"prompt": "Hi"}', (), "line 2: there is no answer"),
        ("", (), "nothing to draft"),
        ("", ("--encoding", "klingon"), "--encoding takes a name such as cp1252.*not 'klingon'"),
        ("", ("--drafter", "best"), "no drafter 'best'. Choose from auto"),
    ],
)
def test_replay_names_what_is_wrong(tiny, tmp_path, content, flags, message):
    (chats := tmp_path / "chats.jsonl").write_text(content)
    with pytest.raises(LoadError, match=message):
        lookup("replay", chats, "--model", tiny(), *flags)


def test_serve_drafts_from_a_corpus_and_with_no_history_from_no_earlier_answer(tiny, engine, tmp_path):
    (text := tmp_path / "poem.txt").write_text(POEM)
    lookup("corpus", "build", text, "-o", tmp_path / "poem", "--model", tiny())
    with serving(tiny(), "--corpus", tmp_path / "poem", "--no-history", "--threads", 1) as server:
        # The grammar forces no letter, so the corpus has a chance at each, whatever nodes cost on a busy machine.
        choices = [POEM, *(POEM[:length] + "#" for length in range(len(POEM)))]
        recital = {"type": "json_schema", "json_schema": {"schema": {"enum": choices}}}
        for _ in range(2):
            create(server, "Hi", response_format=recital, max_tokens=99, logit_bias={engine.encode("#")[0]: -100})
            create(server, "Hi", extra={"ignore_eos": True})
        assert server.metric("spec_decode_num_draft_tokens_total", source="corpus") > 0
        assert server.metric("spec_decode_num_draft_tokens_total", source="history") == 0
