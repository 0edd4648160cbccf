"""`spark-submit [options] jobs/index.py ARGUMENTS` runs `cbir index ARGUMENTS`."""

import sys

from cbir.cli import main

if __name__ == "__main__":
    main(["index", *sys.argv[1:]])
