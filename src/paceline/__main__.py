"""`python -m paceline`, which is also how torchrun starts it."""

import sys

from paceline.cli.main import main

sys.exit(main())
