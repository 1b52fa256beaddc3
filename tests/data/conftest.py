import pytest

from paceline.data.loading.loader import load_data
from paceline.data.loading.preview import passages
from paceline.data.tokenization.changed_model import open_model
from paceline.data.tokenization.tokenizer import Tokenizer
from paceline.spec.model.source import locate_model
from tests.support.examples import write_jsonl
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
        return load_data(asked, open_model(asked, weights=False)).datasets.train

    return corpus


@pytest.fixture
def shown(model, read, tmp_path):
    """`shown(*rows, **settings)` gives each example's text, with its targets in braces."""

    def texts(*rows, path=None, **values):
        corpus = read(path or write_jsonl(tmp_path / "rows.jsonl", rows), **values)
        tokenizer = Tokenizer(locate_model(str(model), weights=False))
        return [
            "".join(f"{{{x.text}}}" if x.is_target else x.text for x in passages(each, tokenizer))
            for each in corpus
        ]

    return texts
