import http.server
import json
import signal
import socket
import subprocess
import threading

import pytest

from lookup_server.launch import log_exposure
from tests.support.models import save_tiny_model
from tests.support.servers import run_lookup, serving


def assert_refused(result, *phrases):
    message = result.stderr.splitlines()[-1]
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert message.startswith("lookup: ") and all(phrase in message for phrase in phrases), message


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("base"), "llama", template=None)


def test_it_shows_progress_then_what_is_served_and_a_curl_command_that_works(server):
    for phrase in ("Fetching", "Loading weights", "Compiling", "device ", "runner ", "KV capacity"):
        assert phrase in server.log
    [command] = [line for line in server.log.splitlines() if line.startswith("curl ")]
    reply = subprocess.check_output(f"{command} --silent --noproxy '*'", shell=True)
    assert json.loads(reply)["choices"][0]["message"]["content"]


def test_flags_come_from_the_environment_too_and_ctrl_c_is_quiet(base_model, tmp_path):
    (template := tmp_path / "template.jinja").write_bytes(b"\xef\xbb\xbf{{ messages[0].content }}\r\n")
    env = {
        "LOOKUP_MODEL": str(base_model),
        "LOOKUP_SERVED_MODEL_NAME": "mine",
        "LOOKUP_NO_PREFIX_CACHE": "true",
        "LOOKUP_SPECULATION": "OFF",
        "LOOKUP_CHAT_TEMPLATE": str(template),
        "LOOKUP_THREADS": "",
    }
    with serving(env=env) as server:
        for _ in range(2):
            messages = [{"role": "user", "content": "abc"}]
            usage = server.client.chat.completions.create(model="mine", messages=messages, max_tokens=2).usage
            assert (usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens) == (3, 0)
        assert server.metric("info", speculation="off") == 1
        server.process.send_signal(signal.SIGINT)
        server.process.wait(60)
        assert "Traceback" not in server.log


def test_a_port_in_use_is_reported(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_refused(run_lookup("serve", tiny(), "--port", taken.getsockname()[1]), "in use", "--port")


def test_a_model_that_is_not_on_the_hub_is_reported(tmp_path):
    class EmptyHub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        result = run_lookup("serve", "nobody/nothing", "--port", 0, env=env)
        hub.shutdown()
    assert_refused(result, "Can't find nobody/nothing", "Check the name")


def test_an_unavailable_device_is_reported(tiny):
    assert_refused(run_lookup("serve", tiny(), "--port", 0, "--device", "cuda:99"), "cuda:99", "--device auto")


def test_only_an_address_beyond_loopback_with_no_key_gets_a_warning(caplog):
    log_exposure("127.0.0.1", has_keys=False)
    log_exposure("0.0.0.0", has_keys=True)
    assert "--api-key" not in caplog.text
    log_exposure("0.0.0.0", has_keys=False)
    assert "no --api-key" in caplog.text
