"""Prints where Debian's package clients fetch from by default, so that sbx need not know."""

import json
import subprocess
from pathlib import Path

from pip._internal.models.index import PyPI

sources = Path("/etc/apt/sources.list")
found = {
    "pip": [PyPI.simple_url, f"https://{PyPI.file_storage_domain}/"],
    "npm": [subprocess.check_output(["npm", "config", "get", "registry"], text=True).strip()],
    "apt": sorted({word for word in sources.read_text().split() if "://" in word})
    if sources.exists()
    else [],
}
print(json.dumps(found))
