"""Prints where Debian's package clients fetch from by default, so that sbx need not know."""

import json
import subprocess

from pip._internal.models.index import PyPI

found = {
    "pip": [PyPI.simple_url, f"https://{PyPI.file_storage_domain}/"],
    "npm": [subprocess.check_output(["npm", "config", "get", "registry"], text=True).strip()],
}
print(json.dumps(found))
