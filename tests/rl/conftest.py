import pytest

from tests.support.post_training import save_terse_model


@pytest.fixture(scope="session")
def terse(tiny, tmp_path_factory):
    return save_terse_model(tiny(), tmp_path_factory.mktemp("terse"))
