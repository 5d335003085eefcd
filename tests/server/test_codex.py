"""The real Codex CLI, against a tiny model that says what it is told to in Qwen3.5's format."""

import json
import os
import subprocess

from transformers import AutoTokenizer

from tests.support.hosting import hosting
from tests.support.models import SMOL
from tests.support.programs import need, run
from tests.support.published import save_published

CONFIG = """
model = "tiny"
model_provider = "lookup"
check_for_update_on_startup = false
analytics.enabled = false
features = {{ plugins = false, apps = false }}

[model_providers.lookup]
name = "lookup"
base_url = "{url}/v1"
wire_api = "responses"
"""
SMALL = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "max_position_embeddings": 32768}
CALL = """I should read it.
</think>

<tool_call>
<function=exec_command>
<parameter=cmd>
cat "tide.txt"
</parameter>
<parameter=login>
False
</parameter>
</function>
</tool_call>"""


def test_codex_completes_a_turn_that_runs_a_tool_and_most_of_its_second_prompt_is_cached(tmp_path):
    codex = need("codex")
    home = tmp_path / "home"
    project = tmp_path / "project"
    home.mkdir(), project.mkdir()
    (project / "tide.txt").write_text("High water at 14:07.")
    model = save_published(tmp_path / "model", "qwen3_5_think", AutoTokenizer.from_pretrained(SMOL), **SMALL)
    with hosting(model) as server, server.saying([CALL, "I have it.\n</think>\n\nAt 14:07."]):
        (home / "config.toml").write_text(CONFIG.format(url=server.url))
        # Whatever else it might try to reach, it reaches only this server.
        proxies = {"HTTP_PROXY": server.url, "HTTPS_PROXY": server.url, "NO_PROXY": "127.0.0.1"}
        environment = {"PATH": os.environ["PATH"], "HOME": str(home), "CODEX_HOME": str(home), **proxies}
        command = [codex, "exec", "--json", "--skip-git-repo-check", "When is high water?"]
        output = run(*command, cwd=project, env=environment, stdin=subprocess.DEVNULL)
        second = len(server.engine.last_prompt)
        text = server.prompt

    *events, last = map(json.loads, output.splitlines())
    items = {event["item"]["type"]: event["item"] for event in events if event["type"] == "item.completed"}
    assert "High water at 14:07." in items["command_execution"]["aggregated_output"], output
    assert items["agent_message"]["text"] == "At 14:07." and last["type"] == "turn.completed"
    assert CALL in text and "High water at 14:07." in text.partition(CALL)[2]
    print(f"Codex's second prompt: {second} tokens, {last['usage']['cached_input_tokens']} cached")
    assert last["usage"]["cached_input_tokens"] > 0.9 * second
