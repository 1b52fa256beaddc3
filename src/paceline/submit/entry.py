"""Run `paceline` with the arguments in a variable, where no shell can come between."""

import json
import os
import sys

ARGUMENTS = "PACELINE_ARGUMENTS"

if __name__ == "__main__":
    os.execv(sys.executable, [sys.executable, "-m", "paceline", *json.loads(os.environ[ARGUMENTS])])
