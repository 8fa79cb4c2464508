import sys

from lit_rotinv.cli import main

if __name__ == "__main__":
    sys.exit(main())
