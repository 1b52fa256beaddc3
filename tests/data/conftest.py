import pytest

from paceline.data.run_data import RunData
from paceline.spec.source import locate_model
from tests.support.models import save_description
from tests.support.training import settings


@pytest.fixture
def model(tmp_path):
    return save_description(tmp_path / "model")


@pytest.fixture
def read(model):
    """`read(path, **settings)` gives the corpus."""

    def corpus(path, **values):
        return RunData(
            settings(model, path, **values), locate_model(str(model), weights=False)
        ).train

    return corpus
