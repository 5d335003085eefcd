"""Generated requests. FUZZ_REQUESTS=10000 makes it the full run, and `-s` shows the statuses."""

import json
import os
from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, given, settings

from tests.support.bodies import BODIES, requests
from tests.support.dialects import save_dialect
from tests.support.hosting import hosting

REQUESTS = int(os.environ.get("FUZZ_REQUESTS", 600)) // 2  # for each model


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def check_stream(path, text):
    *events, end = text.split("\n\n")
    contents = [event.partition("data: ")[2] for event in events]
    assert end == ""
    if path == "/v1/responses":
        assert strict_json(contents[-1])["type"] in ("response.completed", "response.incomplete"), contents[-1]
    elif path == "/v1/messages":
        assert [strict_json(content) for content in contents][-1] == {"type": "message_stop"}, contents[-1]
    else:
        assert contents.pop() == "[DONE]"
        assert all("choices" in strict_json(content) for content in contents), contents[-1]


@pytest.mark.parametrize(("model", "quantization"), [("llama", "q4_0"), ("qwen3.5", None)])
def test_no_request_gets_a_5xx_or_hangs(tmp_path, caplog, model, quantization):
    seen = Counter()

    @settings(max_examples=REQUESTS, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(requests())
    def send(request):
        path, body = request
        status, text = hosted.request("POST", path, body)
        seen[path, status] += 1
        assert status in (200, 400), text
        if status == 400:
            assert set(strict_json(text)["error"]) == {
                "message",
                "type",
                *(() if path.startswith("/v1/messages") else ("param", "code")),
            }
        elif text.startswith("{"):
            assert not strict_json(text).get("error")
        else:
            check_stream(path, text)

    with hosting(save_dialect(tmp_path, "hermes", model), max_model_len=768, quantization=quantization) as hosted:
        send()
        hosted.wait_until_idle()
    print(seen.total(), "requests:", sorted(seen.items()))
    assert seen.total() >= REQUESTS and all(seen[path, status] for path in BODIES for status in (200, 400))
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
