"""Print settings.md from the definitions of the settings. `make docs` runs this."""

import json

from paceline.spec.settings import RunSettings

print("""# Settings

Settings come from these defaults, then a TOML run file, then flags. `paceline train --help` lists
the flags; any other setting is `--set section.key=value`. Relative paths count from the working
directory. A run's `run.toml` holds every setting as resolved.""")

for section, defaults in RunSettings():
    print(f"\n## [{section}]\n\n| Key | Default | Meaning |\n|---|---|---|")
    for key, field in type(defaults).model_fields.items():
        default = "" if field.default in (None, "", (), {}) else f"`{json.dumps(field.default)}`"
        print(f"| `{key}` | {default} | {' '.join(str(field.description).split())} |")
