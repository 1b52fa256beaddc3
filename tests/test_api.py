import pytest

from paceline import api


def test_every_public_name_loads_and_no_other():
    assert [getattr(api, name).__name__ for name in api.__all__] == api.__all__
    assert sorted(" ".join(api._HOMES.values()).split()) == sorted(api.__all__)
    with pytest.raises(AttributeError):
        _ = api.nothing
