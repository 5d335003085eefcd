import functools

import pytest

from tests.support.vision import save_tiny_vision


@pytest.fixture(scope="session")
def vision_folder(tmp_path_factory):
    return functools.cache(lambda family: save_tiny_vision(tmp_path_factory.mktemp(family), family))
