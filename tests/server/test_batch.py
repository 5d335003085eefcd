"""`lookup batch`. Tests of the files alone put an echo in the model's place."""

import json
import subprocess
from unittest import mock

import pytest
from typer.testing import CliRunner

from lookup import LoadError
from lookup_server.batch import routes
from lookup_server.batch.results import open_results
from lookup_server.cli.main import app
from tests.support.servers import LOOKUP, wait_until

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
FLAGS = ["--device", "cpu", "--threads", "1", "--no-bigram-table"]


def request(custom_id, url=CHAT, **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


class Files:
    def __init__(self, folder):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.arguments = ["batch", str(self.input), "--output", str(self.output), *FLAGS]

    def write(self, *lines):
        self.input.write_text("".join(f"{line}\n" for line in lines), errors="surrogateescape")

    def run(self, *flags):
        done = CliRunner().invoke(app, [*self.arguments, *map(str, flags)], catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return self.results()

    def results(self):
        """In the input's order."""
        results = map(json.loads, self.output.read_text().splitlines())
        return sorted(results, key=lambda result: int(result["id"].split("_")[2]))


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


@pytest.fixture
def echoed(monkeypatch):
    """The model and the custom_id of each line that was run."""
    seen = []

    class Echo:
        def __init__(self, model, *_):
            if model == "missing":
                raise LoadError("There is no such model.")
            self.model = model

        def answer_and_close(self, lines, count, results):
            for line in lines:
                seen.append((self.model, line.custom_id))
                results.add_response(line, 200, "req", line.body)

    monkeypatch.setattr(routes, "Routes", Echo)
    return seen


def test_every_route_answers_as_the_server_does_with_the_lines_own_models(files, hosted):
    model = hosted.engine.status().model
    sampling = {"temperature": 0, "max_tokens": 8}
    files.write(
        request("chat", model=model, messages=HELLO, stream=True, **sampling),
        request("vector", "/v1/embeddings", model="sentence-transformers/all-MiniLM-L6-v2", input=["a", "b"]),
        request("plain", messages=HELLO, speculation={"mode": "off"}, **sampling),
        request("text", "/v1/completions", prompt="abc", **sampling),
        request("response", "/v1/responses", input="Hello", **sampling),
        request("refused", messages=HELLO, temperature=9),
    )
    results = files.run()
    chat, vector, plain, text, response, refused = (result["response"]["body"] for result in results)
    served = hosted.client.chat.completions.create(model="tiny", messages=HELLO, **sampling).choices[0].message.content
    assert chat["choices"][0]["message"]["content"] == plain["choices"][0]["message"]["content"] == served
    assert response["output"][-1]["content"][0]["text"] == served
    completion = hosted.client.completions.create(model="tiny", prompt="abc", **sampling)
    assert text["choices"][0]["text"] == completion.choices[0].text
    assert [len(each["embedding"]) for each in vector["data"]] == [384, 384]
    assert refused == json.loads(hosted.request("POST", CHAT, {"messages": HELLO, "temperature": 9})[1])
    assert [result["response"]["status_code"] for result in results] == [200] * 5 + [400]
    assert results[-1]["error"]["message"] == refused["error"]["message"]


def test_a_killed_run_resumes_with_no_line_lost_or_doubled(files, tiny):
    names = [f"q{number}" for number in range(40)]
    lengths = [2] * 3 + [100] * 37
    asked = zip(names, lengths, strict=True)
    files.write(*(request(name, model="gpt", messages=HELLO, max_tokens=n, ignore_eos=True) for name, n in asked))
    flags = ["--model", str(tiny()), "--served-model-name", "gpt"]
    with subprocess.Popen([*LOOKUP, *files.arguments, *flags, "--max-num-seqs", "1"]) as process:
        try:
            wait_until(lambda: process.poll() or (files.output.exists() and b"\n" in files.output.read_bytes()), 300)
        finally:
            process.kill()
    kept = files.output.read_bytes().rpartition(b"\n")[0]
    results = files.run(*flags)
    assert kept and files.output.read_bytes().startswith(kept)
    assert [result["custom_id"] for result in results] == names
    assert [result["response"]["body"]["usage"]["completion_tokens"] for result in results] == lengths


def test_a_dead_engine_stops_the_run_and_leaves_its_lines_to_do(files, tiny, monkeypatch):
    load = routes.load_engine

    def dead(*arguments, **keywords):
        engine = load(*arguments, **keywords)
        engine.close()
        return engine

    monkeypatch.setattr(routes, "load_engine", dead)
    files.write(request("a", messages=HELLO))
    with pytest.raises(LoadError, match="has stopped"):
        files.run("--model", tiny())
    assert files.results() == []


def test_an_output_that_is_cut_anywhere_is_completed(files, echoed):
    files.write(request("a"), "not JSON", request("é"))
    expected = files.run()
    whole = files.output.read_bytes()
    for size in [*range(0, 60, 4), *range(60, len(whole), 23), len(whole) - 1, len(whole)]:
        files.output.write_bytes(whole[:size] + b"\0" * (size % 3))
        assert files.run() == expected
    echoed.clear()
    files.write(request("a"), "not JSON", request("é"), request("new"))
    assert len(files.run()) == 4
    assert echoed == [(None, "new")]


def test_a_bad_line_gets_its_reason_and_the_rest_run(files, echoed):
    faults = {
        '{"custom_id": "torn", "bo': "not valid JSON",
        "[1]": "one JSON object",
        "[" * 100_000: "nested too deeply",
        request("caf\udce9"): "not valid UTF-8",
        request(None): "custom_id must be a string",
        request("first"): "Line 1 has the same custom_id",
        request("url", "/v1/images"): "url must be one of",
        request("get").replace("POST", "GET"): "method must be POST",
        request("body").replace("{}", "3"): "body must be a JSON object",
        request("typo", "/v1/embeddings", model="missing"): "no such model",
    }
    files.write(request("first"), *faults, request("last"))
    results = files.run()
    assert echoed == [(None, "first"), (None, "last")]
    for number, (result, words) in enumerate(zip(results[1:-1], faults.values(), strict=True), 2):
        assert result["response"] is None
        assert result["error"]["message"].startswith(f"Line {number}: ") and words in result["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows_are_read(files, echoed, encoding):
    shouted = '{"Custom_ID": "b", "method": "post", "URL": "/V1/Completions/", "body": {"model": "ONE"}}'
    lines = [request("é\u2028", model="one"), " ", shouted, request("c", model="two"), request("d")]
    files.input.write_text("\r\n".join(lines), encoding)
    files.run()
    assert echoed == [("one", "é\u2028"), ("one", "b"), ("one", "d"), ("two", "c")]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda files: files.write(request("a", seed=1)), "another input"),
        (lambda files: files.arguments.extend(["--model", "other"]), "another --model"),
        (lambda files: files.output.write_text('{"id": "batch_req_1_0123", "cus'), "another input"),
        (lambda files: files.output.write_text("My notes"), "not a batch's result"),
        (lambda files: files.arguments.extend(["--output", str(files.input)]), "is the input"),
        (lambda files: files.write(), "It is empty"),
        (lambda files: files.input.unlink(), "does not exist"),
    ],
)
def test_what_is_refused_leaves_the_output_as_it_was(files, echoed, change, message):
    files.write(request("a"))
    files.run()
    change(files)
    before = files.output.read_bytes()
    with pytest.raises(LoadError, match=message):
        files.run()
    assert files.output.read_bytes() == before


def test_a_second_run_on_the_same_output_is_refused(files, echoed):
    files.write(request("a"))
    with open_results(files.output, ()), pytest.raises(LoadError, match="Another run is writing"):
        files.run()
    assert len(files.run()) == 1


@pytest.mark.parametrize(("flags", "message"), [([], "no such model"), (["--model", "m"], "--served-model-name miss")])
def test_a_run_in_which_no_line_could_be_answered_stops(files, echoed, flags, message):
    files.write(request("a", model="missing"))
    with pytest.raises(LoadError, match=message):
        files.run(*flags)
    assert not files.output.exists() or files.results() == []


@pytest.mark.parametrize(
    ("others", "expected"), [([], 8192), ([request("a")], None), ([request("a", model="m")], None)]
)
def test_an_embedder_beside_a_generator_keeps_its_own_context(files, echoed, monkeypatch, others, expected):
    loads = mock.Mock(wraps=routes.Routes)
    monkeypatch.setattr(routes, "Routes", loads)
    files.write(request("vector", "/v1/embeddings", model="embedder"), *others)
    files.run("--max-model-len", 8192, "--kv-cache-gib", 1)
    options = [call.args[2] for call in loads.call_args_list]
    assert [each.max_model_len for each in options] == [expected, *[8192] * len(others)]
    assert {each.kv_cache_gib for each in options} == {1}
