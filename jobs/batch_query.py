"""`spark-submit [options] jobs/batch_query.py ARGUMENTS` runs `cbir batch ARGUMENTS`."""

import sys

from cbir.cli import main

if __name__ == "__main__":
    main(["batch", *sys.argv[1:]])
