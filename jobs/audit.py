"""`spark-submit [options] jobs/audit.py ARGUMENTS` runs `cbir audit ARGUMENTS`."""

import sys

from cbir.cli import main

if __name__ == "__main__":
    main(["audit", *sys.argv[1:]])
