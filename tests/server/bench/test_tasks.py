import json
from collections import Counter

import pytest

from lookup import LoadError
from lookup_server.bench.tasks import Task, load_tasks, select, user

SYSTEM = {"role": "system", "content": "Be brief."}
ANSWER = {"role": "assistant", "content": "Yes."}
LINES = [
    {"id": "a", "bucket": "edit", "messages": [SYSTEM, user("Größe?"), ANSWER, user("Why?"), ANSWER], "max_tokens": 7},
    {"prompt": "Two\nlines"},
    {"question_id": 81, "category": "writing", "turns": ["First", "Second"], "reference": ["x"]},
]
TEXT = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in LINES)


def read(tmp_path, content, name="prompts.jsonl"):
    (file := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return load_tasks(file)


def test_the_bundled_tasks_fill_three_buckets_and_each_has_later_turns():
    tasks = load_tasks(None)
    assert Counter(task.bucket for task in tasks) == {"copy-heavy": 7, "edit-heavy": 6, "reasoning-heavy": 8}
    assert len({task.id for task in tasks}) == len(tasks)
    assert len({task.bucket for task in tasks if task.later_turns}) == 3


def test_messages_prompts_and_turns_are_read(tmp_path):
    assert read(tmp_path, TEXT) == [
        Task("a", "edit", [SYSTEM, user("Größe?"), ANSWER, user("Why?")], [], 7),
        Task("prompts.jsonl:2", "all", [user("Two\nlines")], []),
        Task("81", "writing", [user("First")], ["Second"]),
    ]


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n"),
        "\n \n" + TEXT.replace("\n", "\n\n"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        ("\ufeff" + TEXT).encode("utf-16-be"),
        TEXT.replace('"prompt"', '"Prompt"').replace('"turns"', '"TURNS"'),
    ],
    ids=["bom", "crlf", "blank lines", "utf-16", "utf-16-be", "letter case"],
)
def test_an_untidy_file_reads_the_same_as_a_clean_one(tmp_path, content):
    def contents(tasks):
        return [(task.bucket, task.messages, task.later_turns, task.max_tokens) for task in tasks]

    assert contents(read(tmp_path, content, "export.txt")) == contents(read(tmp_path, TEXT))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "cut', "not valid JSON"),
        ('{"title": "x"}', "messages"),
        ('{"prompt": " "}', "empty"),
        ('{"prompt": "x", "temperature": NaN}', "`temperature` holds NaN"),
        ('{"prompt": "x", "n": 3}', "`n` must be 1"),
        ('{"messages": [{"content": [{"text": "x"}, {"type": "image_url"}]}]}', "not text, 'image_url'"),
        ('{"prompt": "x", "max_tokens": 0}', "max_tokens"),
        ('{"prompt": "x", "max_tokens": "many"}', "max_tokens"),
    ],
)
def test_a_bad_line_is_named_by_its_number(tmp_path, line, cause):
    with pytest.raises(LoadError, match=f"prompts.jsonl, line 5: .*{cause}"):
        read(tmp_path, f"{TEXT}\n{line}\n")


def test_a_file_that_is_empty_an_array_binary_or_missing_is_refused(tmp_path):
    for content, cause in ((b"\n", "no prompts"), (b"[\n{}]", "JSON array"), (b"\x89PNG\0\0\0", "not a text file")):
        with pytest.raises(LoadError, match=cause):
            read(tmp_path, content)
    with pytest.raises(LoadError, match="No such file"):
        load_tasks(tmp_path / "missing")


def test_in_a_folder_each_text_file_is_a_prompt_and_each_subfolder_a_bucket(tmp_path):
    (tmp_path / "code").mkdir()
    files = {"a.txt": "One\r\n".encode("utf-16"), "code/b.json": b'{"x": 1}', ".env": b"secret", "c.png": b"\0\1"}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    assert load_tasks(tmp_path) == [
        Task("a.txt", "all", [user("One")]),
        Task("code/b.json", "code", [user('{"x": 1}')]),
    ]


def test_prompts_that_share_an_id_are_told_apart(tmp_path):
    assert len({task.id for task in read(tmp_path, '{"id": 1, "prompt": "a"}\n{"id": 1, "prompt": "b"}')}) == 2


def test_buckets_take_turns_and_can_be_chosen_and_cut():
    tasks = [Task(name, bucket, []) for name, bucket in zip("abcde", "xxXyz", strict=True)]
    assert [task.id + task.bucket for task in select(tasks)] == ["ax", "dy", "ez", "bx", "cx"]
    assert [(task.id, task.max_tokens) for task in select(tasks, ["Z", "x"], 1, 5)] == [("e", 5), ("a", 5)]
    with pytest.raises(LoadError, match="no bucket 'w'. The prompts have: x, y, z"):  # noqa: RUF043
        select(tasks, ["w"])
