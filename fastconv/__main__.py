"""Runs the command line as ``python -m fastconv``."""

import sys

from fastconv.cli import main

sys.exit(main())
