"""The flags and the cluster file's keys that exist today."""

from paceline.cli.main import _parser
from paceline.spec.cluster.site import Site

_COMMANDS = next(each.choices for each in _parser()._actions if each.choices)

FLAGS = {name: {*parser._option_string_actions} for name, parser in _COMMANDS.items()}
SITE_KEYS = {f"{name}.{key}" for name, section in Site() for key, _ in section}
