"""The public API, and the promise that a program written against a release keeps working."""

import inspect
import re
from pathlib import Path
from unittest.mock import Mock

import pytest

from docs.write_api import calls, members, parameters, public
from paceline import api
from paceline.api import kernels
from paceline.serve.app import Service
from paceline.spec.settings.run_file import FIELDS
from tests.support.manual import PAGES
from tests.support.surface import FLAGS, SITE_KEYS

PROMISED = Path(__file__).parent / "fixtures/promised.txt"


def test_every_public_name_loads_and_no_other():
    assert [getattr(api, name).__name__ for name in api.__all__] == api.__all__
    assert {x for x, home in api._homes().items() if "paceline" in home} == {*api.__all__}
    with pytest.raises(AttributeError):
        _ = api.nothing


def offered():
    """A line for each thing that the manual shows. It lists the whole API and all settings."""
    for module in (api, kernels):
        for name, thing in public(module).items():
            yield name
            yield from (f"{name}.{x}" for x in (members(thing) if inspect.isclass(thing) else ()))
        for name, function in calls(module):
            for place, each in enumerate(parameters(function)):
                yield f"{name}({each})" + f" at {place}" * (each.kind < each.VAR_POSITIONAL)
    shown = {*re.findall(r"--[\w-]+|/[\w/]+", " ".join(x.read_text() for x in PAGES.values()))}
    yield from (f"paceline {name} {x}" for name, flags in FLAGS.items() for x in flags & shown)
    yield from (f"route {x.path}" for x in Service.app(Mock()).routes if x.path in shown)
    yield from (f"setting {name}" for name in FIELDS)
    yield from (f"cluster {key}" for key in SITE_KEYS)


def test_all_that_was_promised_is_still_offered():
    """A line leaves that file only with an upgrade step in the changelog."""
    promised, now = {*PROMISED.read_text().splitlines()}, {*offered()}
    assert not promised - now, "this would break users' programs"
    assert not now - promised, f"add these to {PROMISED.name}"
