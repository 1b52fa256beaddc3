"""Run `paceline` with arguments from an environment variable, so that no shell parses them."""

import json
import os
import sys

ARGUMENTS = "PACELINE_ARGUMENTS"

if __name__ == "__main__":
    os.execv(sys.executable, [sys.executable, "-m", "paceline", *json.loads(os.environ[ARGUMENTS])])
