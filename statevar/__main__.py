"""`python -m statevar`."""

import sys

from statevar.cli import main

if __name__ == "__main__":
    sys.exit(main())
