"""`python -m qc.compiler` is the `qc` command."""

import sys

from qc.compiler.cli import main

if __name__ == "__main__":
    sys.exit(main())
