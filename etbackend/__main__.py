"""`python -m etbackend`."""

import sys

from etbackend.cli import main

if __name__ == "__main__":
    sys.exit(main())
