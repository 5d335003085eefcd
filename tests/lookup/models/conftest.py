import functools

import pytest

from tests.support.drafters import save_tiny_pair


@pytest.fixture(scope="session")
def saved_pair(tmp_path_factory):
    """A tiny target and its drafter, by their kind. Tests must not change these files."""
    return functools.cache(lambda kind, oracle=None: save_tiny_pair(tmp_path_factory.mktemp("pair"), kind, oracle))
