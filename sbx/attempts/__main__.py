"""`python -m sbx.attempts TRIAL`. The secrets that a client lends come on stdin."""

import logging
import sys

import msgspec

from sbx.attempts import runner
from sbx.secrets import loans

logging.basicConfig(format="%(asctime)s %(name)s: %(message)s")
loans.inherited.update(msgspec.json.decode(sys.stdin.buffer.read(), type=dict[str, loans.Loan]))
runner.run(sys.argv[1])
