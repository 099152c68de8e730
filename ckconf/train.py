"""`python -m ckconf.train`, which is `ckconf train`."""

import sys

from ckconf.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
