"""Real server processes on loopback."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families

LOOKUP = [sys.executable, "-m", "lookup_server"]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def run_lookup(*args, env=None):
    command = [*LOOKUP, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, env={**os.environ, **(env or {})})


class Endpoint:
    """A client's view of a server."""

    def __init__(self, model, port):
        self.model, self.port, self.url = model, port, f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0, timeout=120)

    def connect(self):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120))

    def request(self, method, path, body=None, headers=None):
        """The status and the text of a response. A body that is not bytes is sent as JSON."""
        with self.connect() as connection:
            data = body if body is None or isinstance(body, bytes) else json.dumps(body)
            connection.request(method, path, data, headers or {})
            response = connection.getresponse()
            return response.status, response.read().decode()

    def samples(self):
        families = text_string_to_metric_families(self.request("GET", "/metrics")[1])
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """The sum of a series over the labels that are not given."""
        samples = [sample for sample in self.samples() if sample.name == f"lookup_{name}"]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def wait_until_idle(self):
        gauges = {"lookup_num_requests_running", "lookup_num_requests_waiting", "lookup_kv_cache_usage_perc"}
        wait_until(lambda: {sample.value for sample in self.samples() if sample.name in gauges} == {0})


class Server(Endpoint):
    def __init__(self, process, log_file):
        self.process, self._log_file = process, log_file
        found = wait_until(lambda: re.search(r"Serving (.+) at http://127.0.0.1:(\d+)", self.log) or self._died(), 300)
        super().__init__(found[1].split(", ")[0], int(found[2]))

    def _died(self):
        assert self.process.poll() is None, self.log

    @property
    def log(self):
        return self._log_file.read_text()


@contextlib.contextmanager
def serving(*args, env=None):
    with tempfile.TemporaryDirectory() as folder, open(log_file := Path(folder, "log"), "w") as log:
        command = [*LOOKUP, "serve", "--port", "0", *map(str, args)]
        process = subprocess.Popen(command, stdout=log, stderr=log, env={**os.environ, **(env or {})})
        try:
            yield Server(process, log_file)
        finally:
            process.kill()
            process.wait()
