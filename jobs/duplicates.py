"""`spark-submit [options] jobs/duplicates.py ARGUMENTS` runs `cbir duplicates ARGUMENTS`."""

import sys

from cbir.cli import main

if __name__ == "__main__":
    main(["duplicates", *sys.argv[1:]])
