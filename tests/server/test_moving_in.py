"""The command lines of vLLM and llama-server, and what their users expect of a server."""

import json
import os
import re
import socket
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
import typer
from typer.testing import CliRunner

from lookup import LoadError
from lookup_server.cli.main import app
from lookup_server.http.listen import listen, starting
from tests.support.asking import CHAT, user
from tests.support.models import TEMPLATE, save_tiny_model
from tests.support.servers import Endpoint, serving


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--model a/b --revision v2 --dtype half", {"model": "a/b", "revision": "v2", "dtype": "float16"}),
        ("a/b --served-model-name x y --port 1", {"model": "a/b", "names": ["x", "y"], "port": 1}),
        ("--served-model-name x a/b", {"model": "a/b", "names": ["x"]}),
        ("--served-model-name x --served-model-name=y", {"model": None, "names": ["x", "y"]}),
        ("-tp 2", {"tensor_parallel_size": 2}),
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
        (
            "-s 7 -n 99 --presence-penalty 1.5 --frequency-penalty -0.5",
            {
                "sampling_defaults": {
                    "seed": 7,
                    "max_new_tokens": 99,
                    "presence_penalty": 1.5,
                    "frequency_penalty": -0.5,
                }
            },
        ),
        ("--repeat-penalty 1.1", {"sampling_defaults": {"repetition_penalty": 1.1, "repeat_last_n": 64}}),
        (
            "--repeat-last-n 8 --repeat-penalty 1.1",
            {"sampling_defaults": {"repetition_penalty": 1.1, "repeat_last_n": 8}},
        ),
        ("--repetition-penalty 1.1", {"sampling_defaults": {"repetition_penalty": 1.1}}),
        ("-n -1 -t -1 -np -1", {"sampling_defaults": {}, "threads": None, "max_num_seqs": 64}),
        ("--generation-config vllm", {"generation_config": "vllm", "sampling_defaults": {}}),
        ("--no-bigram-table --no-webui", {"bigram_table": False, "playground": False}),
        ("-hff m.gguf -hf a/b:Q8_0 -ngl 0", {"model": "a/b:m.gguf", "device": "cpu"}),
        ("-dev CUDA1 --kv-cache-memory-bytes 2G", {"device": "cuda:1", "kv_cache_gib": 2}),
        ("--kv-cache-dtype fp8_e4m3", {"kv_cache_dtype": "int8"}),
        ("-ctk q8_0 -ctv Q8_0", {"kv_cache_dtype": "int8"}),
        ("--reasoning off", {"template_variables": {"enable_thinking": False}}),
        ("""--allowed-origins '["https://a.example", "*"]'""", {"origins": ["https://a.example", "*"]}),
        ("--cors-origins http://a.example,http://[::1]:3", {"origins": ["http://a.example", "http://[::1]:3"]}),
        (
            """--enable-lora --lora-modules x=p/x '{"name": "y", "path": "y=1", "base_model_name": "a/b"}' a/b""",
            {"model": "a/b", "lora_modules": {"x": "p/x", "y": "y=1"}},
        ),
        (
            "--lora p/x.v2.GGUF,p/y.v1 --lora z.gguf",
            {"lora_modules": {"x.v2": "p/x.v2.GGUF", "y.v1": "p/y.v1", "z": "z.gguf"}},
        ),
        ("""--limit-mm-per-prompt '{"image": {"count": 3}, "video": 0}'""", {"max_images": 3}),
        ("--limit-mm-per-prompt image=4,audio=0", {"max_images": 4, "language_model_only": False}),
        ("--limit-mm-per-prompt.image 0 --limit_mm_per_prompt.video 1", {"language_model_only": True}),
        ("--no-mmproj", {"language_model_only": True}),
        ("-mm tower.gguf", {"mmproj": Path("tower.gguf")}),
        (
            """--mm-processor-kwargs '{"size": {"a": 1}}' --mm-processor-kwargs.size.longest_edge 512""",
            {"mm_processor_kwargs": {"size": {"a": 1, "longest_edge": 512}}},
        ),
        ("a/b --allowed-media-domains a.example b.example,c:81", {"media_domains": ["a.example", "b.example", "c:81"]}),
        ("--embeddings a/b", {"model": "a/b", "task": "embed"}),
        ("--reranking --embedding --pooling rank", {"task": "rerank"}),
        ("--runner pooling --convert classify", {"task": "rerank", "runner": "auto"}),
        ("--allowed-host a.example,b.example", {"allowed_hosts": ["a.example", "b.example"]}),
    ],
)
def test_their_flags_become_our_settings(settings, line, expected):
    found = settings(line)
    assert {name: found[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("line", "drafter", "needless"),
    [
        ("--draft-model c/d", "c/d", ""),
        ("-md s.gguf --spec-type draft-simple -Cd 3", "s.gguf", "-Cd 3, --spec-type draft-simple"),
        ("--spec-draft-model s.gguf --spec-draft-n-max 3", "s.gguf", "--spec-draft-n-max 3"),
        ("-md s.gguf --spec-type ngram-mod,draft-dflash", "s.gguf", "--spec-type ngram-mod,draft-dflash"),
        ("-hfd c/d:Q8_0", "c/d:Q8_0", ""),
        ("-md s.gguf --spec-draft-hf c/d:Q8_0", "c/d:s.gguf", ""),
        ("-hfd a/b --spec-type draft-mtp", None, "-hfd a/b, --spec-type draft-mtp"),
        ("-md s.gguf --spec-type none", None, "-md s.gguf"),
        ("-md s.gguf --no-drafter", None, "-md s.gguf"),
        ("-md s.gguf --runner transformers", None, "-md s.gguf"),
        (
            """-sc '{"method": "eagle3", "model": "c/d", "num_speculative_tokens": 3}'""",
            "c/d",
            "-sc.method eagle3, -sc.num_speculative_tokens 3",
        ),
        ("""--speculative_config='{"model": "c/d"}'""", "c/d", ""),
        ("--speculative-config.model c/d -sc.method=gemma4_mtp", "c/d", "-sc.method gemma4_mtp"),
        ("--spec-method dspark --spec-model c/d --spec-tokens 7", "c/d", "--spec-tokens 7, --spec-method dspark"),
        ("""-sc '{"method": "qwen3_next_mtp", "model": null}'""", None, "-sc.method qwen3_next_mtp, -sc.model None"),
        ("""-sc '{"method": "mtp", "model": "a/b"}'""", None, "-sc.method mtp, -sc.model a/b"),
        ("""-sc '{"method": "draft_model", "model": "a/b"}'""", "a/b", "-sc.method draft_model"),
        ("--speculative-model [ngram]", None, "--speculative-model [ngram]"),
        (
            """-sc '{"method": "medusa", "model": "c/d"}'""",
            None,
            "-sc.method medusa, -sc.model c/d (not loaded: medusa is not supported)",
        ),
        ("-sc {model", None, "-sc {model (it is not a JSON object, so it names no drafter)"),
    ],
)
def test_their_drafter_is_loaded_and_its_other_settings_are_needless(settings, caplog, line, drafter, needless):
    caplog.set_level("INFO", "lookup_server")
    found = settings(f"{line} a/b")
    assert (found["model"], found["draft_model"]) == ("a/b", drafter)
    assert found["use_drafter"] == ("--no-drafter" not in line)
    assert found["speculation"] == ("off" if "none" in line else "auto")
    assert caplog.messages == ([f"These flags are not needed here: {needless}."] if needless else [])


def test_their_flag_for_a_drafter_wins_over_our_variable(settings):
    assert settings("a/b", LOOKUP_DRAFT_MODEL="c/d")["draft_model"] == "c/d"
    assert settings("a/b -md s.gguf", LOOKUP_DRAFT_MODEL="c/d")["draft_model"] == "s.gguf"


def test_flags_for_what_is_done_anyway_get_one_log_line(settings, caplog):
    caplog.set_level("INFO", "lookup_server")
    flags = ["--enable-prefix-caching", "--enable-auto-tool-choice", "--tool-call-parser hermes", "-pp 1"]
    assert settings(f"{' '.join(flags)} a/b")["model"] == "a/b"
    assert caplog.messages == [f"These flags are not needed here: {', '.join(flags)}."]


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("--pipeline-parallel-size 2", "--tensor-parallel-size divides"),
        ("-tp 0", "--tensor-parallel-size"),
        ("-tp 2 --runner transformers", "needs the cpu or the cuda runner"),
        ("--lora-scaled a.gguf:0.5", "keeps the scale"),
        ("--lora-modules sql", "NAME=PATH"),
        ("--lora a/x.gguf,b/X.gguf", "Two adapters are named"),
        ("--limit-mm-per-prompt.image -1", "whole number"),
        ("--limit-mm-per-prompt.images 1", "no medium"),
        ("--limit-mm-per-prompt 4", "a JSON object"),
        ("--allowed-media-domains '*'", "must list hosts"),
        ("--pooling cls", "read from the model's files"),
        ("--image-max-tokens 64", "--mm-processor-kwargs"),
        ("a/b c/d --engine-process off", "own process"),
        ("--api-key a secret c/d", "put them first"),
        ("a/b --hf-token a secret", "put them first"),
        ("-ngl 20 --device cuda", "--device cpu"),
        ("--n-cpu-moe 20 --device cuda", "--device cpu"),
        ("--repeat-penalty 1.1 --repetition-penalty 1.2", "only one"),
        ("--dry-multiplier 0.8", "The samplers are"),
        ("--load-format dummy", "read from the files"),
        ("--max-model-length 5", "Did you mean --max-model-len?"),
        ("a/b --attention-backend", "needs a value"),
        ("--allowed-host http://a.example", "such as llm.example.com"),
        ("-ctk q4_0", "--kv-cache-dtype int8"),
        ("--max-model-len lots", "such as 32768 or 32K"),
        ("--gpu-memory-utilization 90", "gpu_memory_utilization"),
        ("--default-chat-template-kwargs [1]", "a JSON object"),
        ("--override-generation-config '{\"beams\": 2}'", "beams"),
        ("--top-p 7", "top_p"),
        ("a/b --model c/d", "Name one"),
        ("--draft-model c/d -md s.gguf", "Two drafters are named"),
        ("--draft-model c/d --no-drafter", "contradict"),
        ("a/b -md", "needs a value"),
    ],
)
def test_what_cant_be_done_is_refused_with_a_remedy(settings, line, remedy):
    with pytest.raises(LoadError, match=remedy):
        settings(line)


@pytest.mark.parametrize(
    "line",
    [
        "a/b --trust-remote-code --enforce-eager --attention-backend FLASHINFER --max-num-batched-tokens 8192 -O3",
        "a/b --tokenizer_mode mistral --config_format mistral --load_format mistral --tool-call-parser mistral",
        """a/b --language-model-only --speculative-config '{"method": "mtp", "num_speculative_tokens": 2}' --seed 0""",
        "a/b --limit-mm-per-prompt.image 0 --mm-processor-cache-gb 0 -cc.cudagraph_mode=NONE --no-async-scheduling",
        "--cudagraph-capture-sizes 8 a/b --mamba_ssm_cache_dtype float32 --enable-expert-parallel --runner generate",
        "-hf a/b -c 0 --jinja -ub 2048 -b 2048 --n-cpu-moe 12 -fa on --no-mmap --mlock --device cpu",
        "-hf a/b -ngl 35 -sm row -fa --temp 0.6 --min-p 0 --presence-penalty 1.5 -n 32768 --no-context-shift -dev none",
        "-m a/b -ot '.ffn_.*_exps.=CPU' --threads -1 --prio 3 --seed 3407 --fit on --dry-multiplier 0.0 --device cpu",
        "-m a/b --cache-reuse 256 -md small.gguf --draft-max 16 --spec-draft-n-max 2 --no-mmproj -fa off --no-slots",
    ],
)
def test_command_lines_like_those_of_model_cards_start(settings, caplog, line):
    caplog.set_level("INFO", "lookup_server")
    assert settings(line)["model"] == "a/b"
    [message] = caplog.messages
    assert message.startswith("These flags are not needed here: -")


@pytest.mark.parametrize(("gpus", "refused"), [(0, []), (1, ["-ngl", "-cmoe"]), (2, ["-ngl", "-cmoe", "-ts"])])
def test_flags_that_place_the_model_are_needless_where_there_is_no_choice(settings, monkeypatch, gpus, refused):
    monkeypatch.setattr("lookup.runners.select.resolve_device", lambda *_: torch.device("cuda" if gpus else "cpu"))
    monkeypatch.setattr("torch.accelerator.device_count", lambda: gpus)
    with pytest.raises(LoadError) as error:
        settings("-ngl 20 -cmoe -ts 3,1 --context-shift")
    assert re.findall(r"(-\S+) (?:[\w,]+ )?is not supported", str(error.value)) == ["--context-shift", *refused]


@pytest.mark.parametrize(
    ("line", "gpus", "size"),
    [("-sm row", 4, 4), ("-sm layer -ts 0.5,0.5", 4, 2), ("-sm row -tp 2", 4, 2), ("-sm row -ts 1,1", 1, 1)],
)
def test_llama_servers_equal_split_is_tensor_parallelism(settings, monkeypatch, line, gpus, size):
    monkeypatch.setattr("lookup.runners.select.resolve_device", lambda *_: torch.device("cuda"))
    monkeypatch.setattr("torch.accelerator.device_count", lambda: gpus)
    assert settings(line)["tensor_parallel_size"] == size


def test_all_refusals_come_at_once(settings):
    line = "a/b -pp 2 --lora-scaled x --frobnicate=secret --port x --dtype int3 -ctk q4_0 -c lots --top-p 7 --min-p 7"
    with pytest.raises(LoadError) as error:
        settings(f"{line} --api-key '' --cors-origin nowhere", LLAMA_ARG_SSL_KEY_FILE="key.pem")
    causes = (
        "-pp --lora-scaled --frobnicate --port --dtype q4_0 lots top_p min_p --api-key nowhere LLAMA_ARG_SSL_KEY_FILE"
    )
    assert [cause for cause in causes.split() if cause not in str(error.value)] == []
    assert len(str(error.value).splitlines()) == 12 and "secret" not in str(error.value)


def test_flags_for_the_hub_reach_its_client_and_not_the_log(settings, caplog):
    caplog.set_level("INFO", "lookup_server")
    settings("a/b --hf-token secret --download-dir folder --offline")
    assert [os.environ[name] for name in ("HF_TOKEN", "HF_HUB_CACHE", "HF_HUB_OFFLINE")] == ["secret", "folder", "1"]
    assert caplog.messages == []
    # The client reads the variables when it is imported.
    check = "import sys, lookup_server.cli.main; print('huggingface_hub' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "False\n"


@pytest.mark.parametrize(
    ("line", "variables", "keys"),
    [
        ("", {"VLLM_API_KEY": "a,b"}, ["a,b"]),
        ("", {"LLAMA_API_KEY": "a, b"}, ["a", "b"]),
        ("", {"LLAMA_API_KEY": "a", "LLAMA_ARG_API_KEY_FILE": "keys"}, ["a", "c", "d,e"]),
        ("", {"LOOKUP_API_KEY": "", "VLLM_API_KEY": "a"}, ["a"]),
        ("", {"LOOKUP_API_KEY": "", "VLLM_API_KEY": "", "LLAMA_API_KEY": ""}, []),
        ("", {"LOOKUP_API_KEY": "a b,c", "VLLM_API_KEY": "stale"}, ["a", "b", "c"]),
        ("--api-key a,b --api-key -c3", {"LLAMA_API_KEY": "stale"}, ["a", "b", "-c3"]),
        ("m --api-key a b --api-key-file keys", {}, ["a", "b", "c", "d,e"]),
    ],
)
def test_keys_are_taken_wherever_they_are_given(settings, monkeypatch, tmp_path, line, variables, keys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbfc\r\n# a comment\r\n\r\n d,e \r\n")
    assert settings(line, **variables)["keys"] == keys


@pytest.mark.parametrize(
    ("line", "variables", "reason"),
    [
        ("--api-key ''", {}, "--api-key is empty"),
        ("--api-key=, --api-key a", {}, "--api-key is empty"),
        ("--api-key --jinja", {}, "--api-key needs a value"),
        ("--api-key-file keys", {}, "keys is empty"),
        ("", {"LLAMA_ARG_API_KEY_FILE": "missing"}, "Can't read LLAMA_ARG_API_KEY_FILE"),
        ("", {"VLLM_API_KEY": " "}, "VLLM_API_KEY is empty"),
        ("", {"LOOKUP_API_KEY": " "}, "LOOKUP_API_KEY is empty"),
        ("", {"LLAMA_ARG_SSL_CERT_FILE": "a.pem"}, "ends TLS"),
        ("", {"LLAMA_ARG_API_KEY": "a"}, "Pass --api-key"),
        ("", {"LLAMA_ARG_API_PREFIX": "/hidden"}, "proxy"),
        ("", {"VLLM_MAX_N_SEQUENCES": "1"}, "limits are fixed"),
        ("--middleware auth.Check", {}, "proxy"),
        ("--ssl-ca-certs a.pem", {}, "ends TLS"),
    ],
)
def test_protection_that_would_be_lost_stops_the_start(settings, monkeypatch, tmp_path, line, variables, reason):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "keys").write_text("# none yet\n")
    with pytest.raises(LoadError, match=reason):
        settings(line, **variables)


def test_of_their_other_variables_only_those_that_protect_are_read(settings, caplog):
    found = settings("", LLAMA_ARG_CACHE_PROMPT="False", LLAMA_ARG_UI="0", LLAMA_ARG_HOST="0.0.0.0")
    assert (found["prefix_cache"], found["playground"], found["host"]) == (False, False, "127.0.0.1")
    assert "not read: LLAMA_ARG_HOST." in caplog.text


def test_their_variable_for_an_8_bit_kv_cache_yields_to_a_flag_and_to_ours(settings):
    assert settings("", LLAMA_ARG_CACHE_TYPE_K="q8_0")["kv_cache_dtype"] == "int8"
    assert settings("-ctk f16")["kv_cache_dtype"] == "float16"
    assert settings("", LOOKUP_KV_CACHE_DTYPE="bfloat16")["kv_cache_dtype"] == "bfloat16"


def commands(command, path=()):
    yield path, command
    for name, each in getattr(command, "commands", {}).items():
        yield from commands(each, (*path, name))


def test_help_cuts_no_flag_name_at_80_columns(settings):
    for path, command in commands(typer.main.get_command(app)):
        text = CliRunner().invoke(app, [*path, "--help"], env={"COLUMNS": "80"}).output
        flags = {name for each in command.params for name in each.opts if name.startswith("--")}
        assert flags <= set(re.findall(r"--[\w-]+", text)) and "…" not in text, path
        assert not re.search(r"--[\w-]*-\n", text), path


def test_aliases_and_defaults_apply_and_a_request_overrides_them(tmp_path):
    model = save_tiny_model(tmp_path, "llama", template="{{ opening }}" + TEMPLATE)
    flags = "--served-model-name one two --temperature 0 --log-level warning --default-chat-template-kwargs"
    limit = "--override-generation-config", '{"max_new_tokens": 20}'
    with serving("--model", model, *flags.split(), '{"opening": "12345"}', *limit, "--seed", 3) as server:

        def ask(**fields):
            status, text = server.request("POST", CHAT, {"messages": user("Hi"), "ignore_eos": True, **fields})
            assert status == 200, text
            return json.loads(text)

        plain = ask()
        aliased = ask(model="TWO", speculation={"mode": "off"})
        warm = ask(temperature=2)
        assert plain["choices"] == aliased["choices"] != warm["choices"] and plain["usage"]["completion_tokens"] == 20
        assert (
            plain["usage"]["prompt_tokens"] - ask(chat_template_kwargs={"opening": ""})["usage"]["prompt_tokens"] == 5
        )
        assert warm["choices"] == ask(temperature=2, speculation={"mode": "off"})["choices"]
        assert warm["choices"] != ask(temperature=2, seed=4)["choices"]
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
