import os
import subprocess
import sys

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
