"""Follow what an error message advises."""

import re
import shlex

from paceline.spec.settings.run_file import parse_assignment


def settings_named_in(message):
    """Each `--set` in it, as the keywords that `settings` takes."""
    typed = re.findall(r"--set ('[^']*'|\S+?)[.,]?(?=\s|$)", message)
    assignments = (parse_assignment(*shlex.split(each)) for each in typed)
    return [{name.replace(".", "__"): value} for name, value in assignments]
