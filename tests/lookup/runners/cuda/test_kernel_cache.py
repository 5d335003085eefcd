import os

import pytest
from triton.runtime.cache import FileCacheManager

from lookup.runners.cuda import kernel_cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache" / "triton"))
    return tmp_path / "cache" / "triton"


def test_a_read_only_folder_lends_its_kernels_and_new_ones_go_elsewhere(folder, monkeypatch):
    kernel_cache.choose_kernel_cache()
    FileCacheManager("old").put(b"old", "kernel.cubin")
    monkeypatch.setattr(kernel_cache, "_is_writable", lambda folder: False)  # Permissions don't bind root.
    kernel_cache.choose_kernel_cache()
    FileCacheManager("new").put(b"new", "kernel.cubin")
    assert os.path.samefile(FileCacheManager("old").get_file("kernel.cubin"), folder / "old" / "kernel.cubin")
    assert os.listdir(folder) == ["old"]


def test_kernels_compile_though_the_folder_can_not_be_made(folder):
    folder.parent.touch()
    kernel_cache.choose_kernel_cache()
    assert os.path.isfile(FileCacheManager("new").put(b"new", "kernel.cubin"))
