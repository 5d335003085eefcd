"""What Compose makes of the committed files. No engine is needed."""

import itertools
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.programs import need, run

SERVERS = ("lookup", "lookup-2")


@pytest.fixture(scope="module")
def compose():
    docker = shutil.which("docker")
    if docker and subprocess.run([docker, "compose", "version"], capture_output=True).returncode == 0:
        return [docker, "compose"]
    return [need("docker-compose")]


@pytest.fixture
def resolve(compose, tmp_path):
    """Works on a copy, so that the developer's own .env stays out of it."""
    shutil.copy("docker-compose.yml", tmp_path)
    shutil.copytree("deploy", tmp_path / "deploy")

    def services(cpu=False, replicas=True, dotenv=None, parallel=False):
        if dotenv is not None:
            (tmp_path / ".env").write_text(dotenv)
        files = ["-f", "docker-compose.yml", "-f", "deploy/compose.cpu.yml"] if cpu else []
        if parallel:
            files = ["-f", "docker-compose.yml", "-f", "deploy/compose.parallel.yml"]
        profile = ["--profile", "replicas"] if replicas else []
        env = {name: value for name, value in os.environ.items() if name in ("PATH", "HOME")}
        output = run(*compose, *files, *profile, "config", "--format", "json", cwd=tmp_path, env=env)
        return json.loads(output)["services"]

    return services


@pytest.mark.parametrize(("cpu", "replicas"), list(itertools.product([False, True], repeat=2)))
def test_every_profile_resolves(resolve, cpu, replicas):
    services = resolve(cpu, replicas)
    assert set(services) == {"lookup", "prometheus", "grafana", *(["lookup-2", "router"] if replicas else [])}
    for number, name in enumerate(SERVERS[: 1 + replicas]):
        assert services[name]["build"]["target"] == ("cpu" if cpu else "gpu")
        if cpu:
            assert "deploy" not in services[name]
        else:
            [gpu] = services[name]["deploy"]["resources"]["reservations"]["devices"]
            assert (gpu["capabilities"], gpu["device_ids"]) == (["gpu"], [str(number)])


def test_with_tensor_parallelism_each_server_has_a_gpu_for_each_rank(resolve):
    services = resolve(parallel=True)
    for name, ids in zip(SERVERS, (["0", "1"], ["2", "3"]), strict=True):
        [gpus] = services[name]["deploy"]["resources"]["reservations"]["devices"]
        assert gpus["device_ids"] == ids
        assert services[name]["environment"]["LOOKUP_TENSOR_PARALLEL_SIZE"] == "2"
        assert int(services[name]["shm_size"]) == 2**30


def test_ports_are_on_loopback_and_images_are_pinned(resolve):
    services = resolve().values()
    assert {port["host_ip"] for service in services for port in service.get("ports", [])} == {"127.0.0.1"}
    images = [service["image"] for service in services if "build" not in service]
    images += re.findall(r"ARG BASE_IMAGE=(.+)", Path("Dockerfile").read_text())
    assert len(images) == 3 and all(re.search(r":v?\d+\.\d+\.\d+", image) for image in images)


def test_settings_come_from_dotenv_and_reach_only_who_needs_them(resolve):
    dotenv = "LOOKUP_MODEL=org/model\r\nLOOKUP_API_KEY=the-key\r\nHF_TOKEN=the-token\r\n\r\nLOOKUP_MAX_QUEUE=7\r\n"
    services = resolve(dotenv=dotenv + "LOOKUP_PORT=1\r\n")
    for name in SERVERS:
        assert services[name]["environment"] == {
            "LOOKUP_MODEL": "org/model",
            "LOOKUP_API_KEY": "the-key",
            "HF_TOKEN": "the-token",
            "LOOKUP_MAX_QUEUE": "7",
            "LOOKUP_HOST": "0.0.0.0",
            "LOOKUP_PORT": "8000",
        }
    assert services["router"]["environment"] == {"LOOKUP_API_KEY": "the-key"}
    assert "the-" not in json.dumps([services["prometheus"], services["grafana"]])


def test_the_servers_check_the_name_that_a_browser_uses(resolve):
    for dotenv, names in (("", "localhost"), ("LOOKUP_ALLOWED_HOST=a.example,b.example", "a.example,b.example")):
        services = resolve(dotenv=dotenv)
        assert [services[name]["command"] for name in SERVERS] == [["serve", "--allowed-host", names]] * 2


def test_the_example_dotenv_sets_nothing(resolve):
    settings = resolve(dotenv=Path(".env.example").read_text())["lookup"]["environment"]
    assert {name for name, value in settings.items() if value} == {"LOOKUP_HOST", "LOOKUP_PORT"}


def test_the_services_find_each_other_and_their_files(resolve):
    services = resolve()

    def mounted(service, path):
        [mount] = [mount for mount in services[service]["volumes"] if Path(path).is_relative_to(mount["target"])]
        return Path(mount["source"], Path(path).relative_to(mount["target"]))

    def read(service, path):
        return yaml.safe_load(mounted(service, path).read_text())

    [group] = read("prometheus", "/etc/prometheus/targets.yml")
    assert group["targets"] == [f"{name}:8000" for name in SERVERS]
    assert services["router"]["command"][1:] == [f"http://{target}" for target in group["targets"]]

    scrape_interval = read("prometheus", "/etc/prometheus/prometheus.yml")["global"]["scrape_interval"]
    [source] = read("grafana", "/etc/grafana/provisioning/datasources/prometheus.yml")["datasources"]
    assert (source["url"], source["jsonData"]["timeInterval"]) == ("http://prometheus:9090", scrape_interval)
    [provider] = read("grafana", "/etc/grafana/provisioning/dashboards/lookup.yml")["providers"]
    home = mounted("grafana", services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert home in mounted("grafana", provider["options"]["path"]).iterdir()
