import os
import resource
import subprocess
import sys

import pytest

PROGRAM = """
from lookup.jit import entry_point

@entry_point
def double(x):
    return 2 * x

print(double(21))
"""


def test_with_no_writable_cache_folder_no_code_is_kept_beside_the_source(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "not a folder").touch()
    env = {**os.environ, "XDG_CACHE_HOME": str(tmp_path / "not a folder"), "NUMBA_CACHE_DIR": ""}
    assert subprocess.check_output([sys.executable, tmp_path / "program.py"], env=env, text=True) == "42\n"
    assert not list(tmp_path.rglob("*.nbc"))


@pytest.mark.parametrize("suffix", ["nbc", "nbi"])
def test_a_damaged_cache_is_rebuilt_and_a_full_disk_stops_nothing(tmp_path, suffix):
    (program := tmp_path / "program.py").write_text(PROGRAM)

    def run(**options):
        env = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        assert subprocess.check_output([sys.executable, program], env=env, text=True, **options) == "42\n"

    run()
    [file] = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(b"")
    run(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)))
    run()
    assert file.stat().st_size
