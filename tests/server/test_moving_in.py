"""The command lines of vLLM and llama-server, and what their users expect of a server."""

import json
import shlex
import socket
import subprocess
import sys
from importlib.metadata import version

import pytest
from typer.testing import CliRunner

from lookup import LoadError
from lookup_server.cli.main import app
from lookup_server.http.listen import listen, starting
from tests.support.asking import CHAT, user
from tests.support.models import TEMPLATE, save_tiny_model
from tests.support.servers import Endpoint, serving


@pytest.fixture
def settings(monkeypatch):
    """What a command line would launch."""
    launched = []
    monkeypatch.setattr("lookup_server.launch.launch", lambda *all: launched.append(all))
    monkeypatch.setattr("lookup_server.cli.main.configure_logging", lambda: None)
    monkeypatch.setattr("lookup_server.cli.serve.configure_logging", lambda level: None)

    def parse(line):
        result = CliRunner().invoke(app, ["serve", *shlex.split(line)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        model, options, frontage = launched.pop()
        return {"model": model} | {name: getattr(each, name) for each in (options, frontage) for name in dir(each)}

    return parse


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--model a/b --revision v2 --dtype half", {"model": "a/b", "revision": "v2", "dtype": "float16"}),
        ("a/b --served-model-name x y --port 1", {"model": "a/b", "names": ["x", "y"], "port": 1}),
        ("--served-model-name x a/b", {"model": "a/b", "names": ["x"]}),
        ("--served-model-name x --served-model-name=y", {"model": None, "names": ["x", "y"]}),
        ("--gpu_memory_utilization 0.9", {"gpu_memory_utilization": 0.9}),
        ("--max-model-len 32k", {"max_model_len": 32_000}),
        ("--max-model-len=32K", {"max_model_len": 32_768}),
        ("--no-enable-prefix-caching --uvicorn-log-level warning", {"prefix_cache": False}),
        (
            "-m m.gguf -c 4096 -t 3 --alias x,y",
            {"model": "m.gguf", "max_model_len": 4096, "threads": 3, "names": ["x", "y"]},
        ),
        ("-hf a/b:Q4_K_M -c 0 -ngl 99 -fa --jinja", {"model": "a/b:Q4_K_M", "max_model_len": None}),
        (
            "--temp 0.5 --override-generation-config '{\"top_k\": 3}'",
            {"sampling_defaults": {"temperature": 0.5, "top_k": 3}},
        ),
    ],
)
def test_their_flags_become_our_settings(settings, line, expected):
    found = settings(line)
    assert {name: found[name] for name in expected} == expected


def test_flags_for_what_is_done_anyway_get_one_log_line(settings, caplog):
    caplog.set_level("INFO", "lookup_server")
    flags = ["--enable-prefix-caching", "--enable-auto-tool-choice", "--tool-call-parser hermes", "-tp 1"]
    assert settings(f"{' '.join(flags)} a/b")["model"] == "a/b"
    assert caplog.messages == [f"These flags are not needed here: {', '.join(flags)}."]


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("--tensor-parallel-size 2", "one server for each GPU"),
        ("--enable-lora", "Merge the adapter"),
        ("-ngl 20", "--device cpu"),
        ("--kv-cache-dtype fp8", "--kv-cache-dtype float16"),
        ("--max-model-len lots", "such as 32768 or 32K"),
        ("--gpu-memory-utilization 90", "gpu_memory_utilization"),
        ("--default-chat-template-kwargs [1]", "a JSON object"),
        ("--override-generation-config '{\"beams\": 2}'", "beams"),
        ("--top-p 7", "top_p"),
        ("a/b --model c/d", "Name one"),
    ],
)
def test_what_cant_be_done_is_refused_with_a_remedy(settings, line, remedy):
    with pytest.raises(LoadError, match=remedy):
        settings(line)


def test_aliases_and_defaults_apply_and_a_request_overrides_them(tmp_path):
    model = save_tiny_model(tmp_path, "llama", template="{{ opening }}" + TEMPLATE)
    flags = "--served-model-name one two --temperature 0 --log-level warning --default-chat-template-kwargs"
    limit = "--override-generation-config", '{"max_new_tokens": 20}'
    with serving("--model", model, *flags.split(), '{"opening": "12345"}', *limit) as server:

        def ask(**fields):
            status, text = server.request("POST", CHAT, {"messages": user("Hi"), "ignore_eos": True, **fields})
            assert status == 200, text
            return json.loads(text)

        plain, aliased, warm = ask(), ask(model="TWO", speculation={"mode": "off"}), ask(temperature=2)
        assert plain["choices"] == aliased["choices"] != warm["choices"] and plain["usage"]["completion_tokens"] == 20
        assert (
            plain["usage"]["prompt_tokens"] - ask(chat_template_kwargs={"opening": ""})["usage"]["prompt_tokens"] == 5
        )
        assert [each.id for each in server.client.models.list()] == ["one", "two"] and "POST" not in server.log


def test_health_answers_503_while_the_model_loads_and_the_port_stays_open():
    with listen("127.0.0.1", 0) as listener:
        with starting(listener):
            status, text = Endpoint("", listener.getsockname()[1]).request("GET", "/health")
        assert (status, json.loads(text)["error"]["code"]) == (503, "loading")
        socket.create_connection(listener.getsockname()).close()


def test_the_version_and_the_schemas_are_served(hosted):
    assert json.loads(hosted.request("GET", "/version")[1]) == {"version": version("lookup-server")}
    document = json.loads(hosted.request("GET", "/openapi.json")[1])
    reference = document["paths"][CHAT]["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"]
    assert {"messages", "speculation"} <= set(document["components"]["schemas"][reference.split("/")[-1]]["properties"])


@pytest.mark.parametrize(("flag", "words"), [("--version", f"lookup {version('lookup-server')}"), ("-h", "serve")])
def test_python_m_lookup_works_beside_a_server_module_of_the_users(tmp_path, flag, words):
    (tmp_path / "server.py").write_text("raise SystemExit('not ours')")
    assert words in subprocess.check_output([sys.executable, "-m", "lookup", flag], cwd=tmp_path, text=True)
