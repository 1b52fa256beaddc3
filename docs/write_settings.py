"""Print settings.md from the definitions of the settings. `make docs` runs this."""

import json

from pydantic import BaseModel

from paceline.spec.cluster.devices import Cluster, Device, Link
from paceline.spec.cluster.site import Site
from paceline.spec.settings.sections import RunSettings, SourceSettings


def print_keys(heading: str, model: type[BaseModel]) -> None:
    print(f"\n## {heading}\n\n| Key | Default | Meaning |\n|---|---|---|")
    for key, field in model.model_fields.items():
        is_blank = field.is_required() or field.default in (None, "", (), [], {})
        default = "" if is_blank else f"`{json.dumps(field.default)}`"
        meaning = " ".join((field.description or "").split()).replace("|", "\\|")
        print(f"| `{key}` | {default} | {meaning} |")


print("""# Settings

Settings come from these defaults, then a TOML run file, then flags. `paceline train --help` lists
the flags; any other setting is `--set section.key=value`. Relative paths count from the working
directory. A run's `run.toml` holds every setting as resolved.""")

for section, defaults in RunSettings():
    print_keys(f"[{section}]", type(defaults))
    if section == "data":
        print_keys("[data.mixture.NAME]", SourceSettings)

print("""
# Cluster files

A cluster file has `format = 1` and these keys. [Planning](planning.md#clusters) has an example.""")

print_keys("Top level", Cluster)
print_keys("[device]", Device)
print_keys("[node_link] and [network]", Link)
for section, defaults in Site():
    print_keys(f"[{section}]", type(defaults))
