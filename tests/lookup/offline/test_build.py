import json
import subprocess
from pathlib import Path

import pytest

from lookup import LoadError
from lookup.offline import build
from lookup.offline.reading import read_text
from lookup.offline.replay import read_recordings
from lookup.progress import silent
from lookup.spec_decode.ngram.corpus import merge_corpora, open_corpus
from lookup.spec_decode.ngram.index import SEPARATOR, tokens_of
from tests.support.asking import user
from tests.support.published import published, save_published


@pytest.fixture
def corpus_of(engine, tiny, tmp_path):
    """Builds a corpus of some files, and returns its documents."""

    def documents(*inputs, name="out.corpus", **options):
        if inputs:
            build.build_corpus(list(inputs), tmp_path / name, str(tiny()), silent, **options)
        tokens = tokens_of(open_corpus(tmp_path / name).index).tolist()
        return "".join("\0" if t == SEPARATOR else engine.decode([t]) for t in tokens).split("\0")[:-1]

    return documents


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


def test_a_folder_gives_its_text_and_chats_and_skips_binary_files_with_a_notice(corpus_of, tmp_path, caplog):
    folder = tmp_path / "project"
    write(folder / "a.py", "x = 1\n")
    write(folder / "b.png", b"\x89PNG\r\n\x1a\n\0\0")
    write(folder / "c.JSONL", json.dumps({"messages": [{"role": "user", "content": "Hi"}], "answer": "Hello"}))
    write(folder / "d.jsonl", '{"level": "info"}')
    write(folder / "docs" / "empty.md", "")
    write(folder / ".env", "KEY=secret")
    write(folder / ".git" / "config", "hidden")
    assert corpus_of(folder) == ["x = 1\n", "Hi", "Hello", '{"level": "info"}']
    assert "binary file" in caplog.text and "b.png" in caplog.text and "d.jsonl, line 1" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_encodings_line_ends_and_blank_lines_make_no_difference(corpus_of, tmp_path, encoding):
    chats = '\n{"Prompt": "café", "completion": null}\n\n{"conversations": [{"from": "gpt", "value": "b"}]}\n'
    files = [("a.txt", "café\nau lait\n"), ("b.jsonl", chats)]
    plain = [write(tmp_path / "plain" / name, text) for name, text in files]
    varied = [write(tmp_path / "varied" / name, text.replace("\n", "\r\n").encode(encoding)) for name, text in files]
    given = {"encoding": encoding} if encoding == "cp1252" else {}
    assert len(corpus_of(*plain, name="plain.corpus")) == len(corpus_of(*varied, name="varied.corpus", **given)) == 3
    assert (tmp_path / "plain.corpus").read_bytes() == (tmp_path / "varied.corpus").read_bytes()


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("shift_jis", "図書館は九時に開きますが、日曜日は閲覧室だけが使えます。本の返却は郵便局の箱にお願いします。"),
        ("gbk", "图书馆九点开门。星期天只有阅览室可以使用。请把要还的书放在邮局旁边的箱子里。"),
        ("cp1252", "It\u2019s “fine” for 5 €"),
        ("cp1252", "Die Bücherei öffnet um neun, und der Lesesaal heißt „Café“. Größere Gruppen zahlen 5 €."),
        ("utf-8", "# -*- coding: latin-1 -*-\n\x1b[1m│ ✓ │ ¿? → ≠ \x1b[0m"),
        ("utf-8", '{"prompt": "Toë Sürü-Feçnîdî"}'),
        ("utf-8", '{"prompt": "凛俩皋辫凛俩皋辫凛俩皋辫"}'),
        ("utf-8", "\x1b[32mok\x1b[0m a +AOk- ~{x~}\n" * 9),
        pytest.param("cp1252", "plain " * 50_000 + "café", id="a late accent"),
    ],
)
def test_text_is_read_in_its_own_encoding(tmp_path, encoding, text):
    assert read_text(write(tmp_path / "a.txt", text.encode(encoding)), encoding) == text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("Größe\ncaf".encode() + b"\xe9 au lait", "line 2: the byte 0xE9 at offset 11 is not valid utf-8"),
        ("Größe\ncaf".encode("utf-8-sig") + b"\xe9 au lait", "line 2: the byte 0xE9 at offset 14 is not valid utf-8"),
        ("a\nb".encode("utf-16") + b"c", "line 2: the byte 0x63 at offset 8 is not valid utf-16"),
    ],
)
def test_a_stray_byte_is_named_with_its_file(corpus_of, tmp_path, data, message):
    with pytest.raises(LoadError, match=f"a.txt, {message}.*--encoding"):
        corpus_of(write(tmp_path / "a.txt", data))


def test_a_folders_file_with_a_stray_byte_is_skipped_with_a_notice(corpus_of, tmp_path, caplog):
    write(tmp_path / "docs" / "a.txt", b"caf\xe9")
    write(tmp_path / "docs" / "b.txt", "tea")
    assert corpus_of(tmp_path / "docs") == ["tea"] and "a.txt, line 1: the byte 0xE9" in caplog.text


def test_a_bom_wins_over_the_given_encoding_and_without_one_nothing_is_guessed(tmp_path):
    assert read_text(write(tmp_path / "a", "café".encode("utf-16")), "cp1252") == "café"
    assert read_text(write(tmp_path / "b", "café".encode("utf-16-le"))) is None
    assert read_text(tmp_path / "b", "utf-16-le") == "café"


@pytest.fixture
def checkout(tmp_path):
    """Each file holds its own name."""
    root = tmp_path / "work" / "project"
    ignored = ["prod.env", "logs/a.log", "src/new/ü b.env", "src/local.txt", "src/lib/key.pem", "vendor/a.txt"]
    for name in ["kept.env", "src/a.py", "src/lib/b.env", *ignored]:
        write(root / name, name)
    for name, patterns in {".": "*.env\nlogs/\nvendor/\n", "src": "local.txt\n", "src/lib": "*.pem\n"}.items():
        write(root / name / ".gitignore", patterns)
    (root / "link").symlink_to("prod.env")
    for repository in (".", "src/lib", "vendor"):
        subprocess.run(["git", "init", "-q", root / repository], check=True)
    subprocess.run(["git", "-C", root, "add", "-f", "kept.env"], check=True)
    return root


@pytest.mark.parametrize(
    ("named", "documents"),
    [
        (".", ["kept.env", "src/a.py", "src/lib/b.env"]),
        ("..", ["kept.env", "src/a.py", "src/lib/b.env"]),
        ("src", ["src/a.py", "src/lib/b.env"]),
        ("logs", ["logs/a.log"]),
        ("prod.env", ["prod.env"]),
    ],
)
def test_what_git_ignores_is_left_out_unless_it_is_named(corpus_of, checkout, monkeypatch, named, documents):
    monkeypatch.chdir(checkout)
    monkeypatch.setenv("GIT_DIR", str(checkout / "vendor" / ".git"))
    assert corpus_of(Path(named)) == documents


def test_a_checkout_is_not_read_where_git_cannot_answer(corpus_of, checkout, tmp_path, monkeypatch):
    write(tmp_path / "worktree" / ".git", "gitdir: ../gone")
    with pytest.raises(LoadError, match=r"Can't ask git .*worktree: fatal: not a git repository"):
        corpus_of(write(tmp_path / "worktree" / "prod.env", "secret").parent)
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))
    with pytest.raises(LoadError, match="git can't be run"):
        corpus_of(checkout)
    assert corpus_of(write(tmp_path / "plain" / "a.txt", "no checkout").parent) == ["no checkout"]


def test_a_long_file_is_kept_whole(corpus_of, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "_PIECE_CHARACTERS", 10)
    text = "one\ntwo\nthree\n" + "x" * 35 + "\nend"
    assert "".join(corpus_of(write(tmp_path / "long.txt", text))) == text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("chats.jsonl", '{"text": "a"}\n\n{"text": ', "chats.jsonl, line 3: it is not valid JSON"),
        ("chats.jsonl", '{"messages": [{"content": 5}]}', "line 1: a message's content must be text"),
        ("chats.jsonl", "1", "line 1: expected a JSON object"),
        ("chats.jsonl", '[\n{"text": "a"}\n]', "is a JSON array. Write one object on each line"),
        ("image.bin", b"\0\1\2", "hold no text"),
        ("missing.txt", None, "no file or folder"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(corpus_of, tmp_path, name, content, message):
    with pytest.raises(LoadError, match=message):
        corpus_of(write(tmp_path / name, content) if content else tmp_path / name)
    assert not (tmp_path / "out.corpus").exists()


def test_merging_equals_building_from_all_the_inputs_even_in_place(corpus_of, tmp_path):
    a = write(tmp_path / "a.txt", "first text")
    b = write(tmp_path / "b.txt", "second text")
    corpus_of(a, name="a"), corpus_of(b, name="b"), corpus_of(a, b, name="both")
    merge_corpora(tmp_path / "a", [tmp_path / "a", tmp_path / "b"])
    assert (tmp_path / "a").read_bytes() == (tmp_path / "both").read_bytes()


def test_calls_in_a_log_are_written_in_the_models_format(tmp_path):
    call = {"id": "1", "function": {"name": "tide", "arguments": '{"port": "Brest"}'}}
    messages = [*user("When?"), {"role": "assistant", "content": None, "tool_calls": [call]}]
    messages += [{"role": "tool", "content": "Noon"}, {"role": "assistant", "content": "At noon."}]
    log = write(
        tmp_path / "log.jsonl", json.dumps({"messages": messages, "tools": [{"function": {"name": "offered"}}]})
    )
    written = "<tool_call>\n<function=tide>\n<parameter=port>\nBrest\n</parameter>\n</function>\n</tool_call>"
    tokenizer = published("qwen3_coder").tokenizer

    build.build_corpus([log], tmp_path / "out", str(save_published(tmp_path / "model", "qwen3_coder")), silent)
    tokens = tokens_of(open_corpus(tmp_path / "out").index)
    assert written in tokenizer.decode(tokens[tokens != SEPARATOR].tolist())
    first, second = read_recordings(log, tokenizer)
    assert tokenizer.decode(first.answer) == written and "offered" in tokenizer.decode(first.prompt)
    assert written in tokenizer.decode(second.prompt)


def test_a_replayed_line_gives_its_template_variables_and_its_system_prompt(tmp_path):
    line = {
        "system": "Be brief.",
        "prompt": "Hi",
        "answer": "Hello",
        "chat_template_kwargs": {"enable_thinking": False},
    }
    tokenizer = published("qwen3").tokenizer
    [recording] = read_recordings(write(tmp_path / "log.jsonl", json.dumps(line)), tokenizer)
    prompt = tokenizer.decode(recording.prompt)
    assert prompt.startswith("<|im_start|>system\nBe brief.") and prompt.endswith("</think>\n\n")
