import subprocess
import sys

import pytest

from benchmarks.forced import force
from tests.support.answers import MODES, REPETITIVE, params

WITHOUT_THE_WEB = """
import os, runpy, sys
sys.modules.update(dict.fromkeys(["fastapi", "starlette", "uvicorn", "pydantic", "prometheus_client", "llguidance"]))

def refuse_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise SystemExit("The benchmark used the network.")

sys.addaudithook(refuse_network)
if "--smoke" in sys.argv:  # The self-check would take the interpreter most of the time, and has tests of its own.
    os.environ["TRITON_INTERPRET"] = "1"
    import pytest
    from lookup.runners.validation import cuda_drafter_checks, cuda_self_check
    from tests.support.interpreter import hasten

    cuda_self_check.check_kernels = cuda_self_check.check_graphs = lambda *arguments: None
    cuda_drafter_checks.check_kernels = cuda_drafter_checks.check_graphs = lambda *arguments: None
    hasten(pytest.MonkeyPatch())
runpy.run_module("benchmarks.gpu", run_name="__main__")
"""


@pytest.fixture
def run_benchmark(pytestconfig):
    def run(*arguments):
        command = [sys.executable, "-c", WITHOUT_THE_WEB, *arguments]
        return subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)

    pytest.importorskip("triton")
    return run


@pytest.mark.parametrize(
    "argument", [pytest.param("--smoke", marks=pytest.mark.triton), pytest.param("", marks=pytest.mark.gpu)]
)
def test_the_gpu_benchmark_checks_and_reports_with_no_network_and_no_web_packages(run_benchmark, argument):
    result = run_benchmark(*argument.split(), "tiny-hybrid-experts")
    assert result.returncode == 0, result.stderr
    parts = [
        "Against transformers",
        "Device busy",
        "top_p, penalty",
        "draft nodes",
        "FORCED ANSWERS",
        "Speculation changed",
    ]
    parts += [
        "| FP8 |",
        "| 4 bits (AWQ) |",
        "| 160.0 | not judged |",
        "| 1.50x | not judged |",
        "| 2.00x | not judged |",
    ]
    parts += ["a KV cache in int8", "`generate`"]
    parts += [f"| {kind} |" for kind in ("draft model", "MTP", "assistant", "DFlash", "DSpark", "EAGLE-3")]
    assert sorted(parts, key=result.stdout.index) == parts
    assert ("SMOKE RUN" in result.stdout) == (argument == "--smoke")


@pytest.mark.triton
def test_each_target_is_met_missed_or_not_measured(capsys):
    pytest.importorskip("triton")
    from benchmarks.gpu.targets import report_targets

    report_targets(160.0, {"FP8": 1.49}, judged=True)
    printed = capsys.readouterr().out
    for cells in ("| 160.0 | 160.0 | met |", "| 1.49x | 1.50x | MISSED |", "| not measured | 2.00x |"):
        assert cells in printed


@pytest.mark.parametrize("mode", MODES)
def test_a_forced_answer_comes_out_of_the_real_loop_and_is_drafted(start_engine, mode):
    engine = start_engine()
    result = force(engine, engine.runner, REPETITIVE, REPETITIVE, params(mode, max_tokens=30))
    assert result.tokens == REPETITIVE and (result.decode_steps < 15) == (mode != "off")
