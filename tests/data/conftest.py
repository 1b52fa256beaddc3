import pytest

from paceline.data.changed_model import open_model
from paceline.data.run_data import RunData
from tests.support.models import save_description
from tests.support.training import settings


@pytest.fixture
def model(tmp_path):
    return save_description(tmp_path / "model")


@pytest.fixture
def read(model):
    """`read(path, **settings)` gives the corpus."""

    def corpus(path, **values):
        asked = settings(model, path, **values)
        return RunData(asked, open_model(asked, weights=False)).train

    return corpus
