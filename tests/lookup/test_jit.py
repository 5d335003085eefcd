import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from lookup import jit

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


# Permissions don't bind root, so the program refuses its own writes as a read-only mount would.
READ_ONLY = """
import errno, os, sys

def refuse_writes(event, arguments):
    writes = event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
    if writes and str(arguments[0]).startswith(os.environ["XDG_CACHE_HOME"]) and sys.argv[1:]:
        raise OSError(errno.EROFS, "Read-only file system")

sys.addaudithook(refuse_writes)
"""


def test_a_warm_cache_is_used_though_it_is_read_only(tmp_path):
    program = tmp_path / "program.py"
    report = "print(double(0.5 if sys.argv[1:] else 1), double.stats.cache_hits.total())"  # A float is not cached.
    program.write_text(READ_ONLY + PROGRAM + report)
    env = {**os.environ, "XDG_CACHE_HOME": str(tmp_path / "cache"), "NUMBA_CACHE_DIR": ""}
    assert subprocess.check_output([sys.executable, program], env=env, text=True) == "42\n2 0\n"
    assert subprocess.check_output([sys.executable, program, "read-only"], env=env, text=True) == "42\n1.0 1\n"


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


def test_the_cache_is_named_after_every_module_that_a_kernel_imports(monkeypatch):
    package, read = Path(jit.__file__).parent, Path.read_bytes

    def digest_after_changing(name):
        monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"#" * (path == package / name))
        return jit.source_digest.__wrapped__(package / "spec_decode/proposers/lookup.py")

    unchanged = digest_after_changing("engine/loop.py")
    assert unchanged == digest_after_changing("nothing.py")
    assert unchanged != digest_after_changing("spec_decode/ngram/matches.py")
    assert unchanged != digest_after_changing("spec_decode/ngram/files.py")  # through history.py


def test_cached_code_loads_without_the_compilers_library_of_functions(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(PROGRAM + "import sys; print('numba.np.linalg' in sys.modules)")
    env = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    assert subprocess.check_output([sys.executable, program], env=env, text=True) == "42\nTrue\n"
    assert subprocess.check_output([sys.executable, program], env=env, text=True) == "42\nFalse\n"
