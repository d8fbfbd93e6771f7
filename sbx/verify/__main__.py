"""`python -m sbx.verify CHECK...` is the child process of `sbx verify`."""

import sys

from sbx.verify import child, run

child.serve(lambda: run.run(run.chosen(sys.argv[1:])))
