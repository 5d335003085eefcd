import shutil

import pytest

from lookup.models.drafters import self_taught
from lookup.training import trainer
from tests.support.training import train


@pytest.fixture
def heads(tmp_path, monkeypatch):
    """Where cached heads go. The compiled kernels stay where they are."""
    monkeypatch.setattr(self_taught, "cache_folder", lambda: tmp_path / "cache")
    return self_taught.heads_folder()


@pytest.fixture(scope="session")
def trained(tiny, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer, "_LEARNING_RATE", 0.01)  # The usual one is for models ten times as wide.
        return train(tiny(), seconds=40, output=tmp_path_factory.mktemp("trained"))


@pytest.fixture
def copied(trained, tmp_path):
    return shutil.copytree(trained.folder, tmp_path / "head")
