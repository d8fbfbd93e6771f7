import logging
import sys

from sbx.attempts import runner

logging.basicConfig(format="%(asctime)s %(name)s: %(message)s")
runner.run(sys.argv[1])
