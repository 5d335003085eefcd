import re
import sys

from benchmarks import kernels


def test_every_kind_of_kernel_is_timed_beside_its_limit(tiny, monkeypatch, capsys):
    sizes = ["--nodes", "1", "70", "--contexts", "200", "--rounds=1"]
    monkeypatch.setattr(sys, "argv", ["kernels", "--model", str(tiny()), *sizes])
    monkeypatch.setattr(kernels, "_BANDWIDTH_BYTES", 2**22)
    kernels.main()
    limits, _, header, _, *lines = capsys.readouterr().out.splitlines()
    assert "integer multiply-adds" in limits and all(kind in header for kind in kernels.KINDS)
    rows = [line.strip("| ").split(" | ") for line in lines]
    assert [row[:2] for row in rows] == [["1", "200"], ["70", "200"]]
    assert all(re.fullmatch(r"[\d.]+ \(\d+%\)", cell) for row in rows for cell in row[3:6])
