#!/bin/sh
# Runs as root inside the new root filesystem, once its packages are installed.
set -eu

useradd --create-home --uid 1000 --shell /bin/bash --groups docker --password '*' agent
echo 'agent ALL=(ALL:ALL) NOPASSWD:SETENV: ALL' >/etc/sudoers.d/agent
chmod 440 /etc/sudoers.d/agent
echo LANG=C.UTF-8 >/etc/default/locale

# The clients say where their registries are, so that sbx need not know.
mkdir -p /etc/sbx
python3 - >/etc/sbx/registries.json <<'PYTHON'
import json, pathlib, subprocess
from pip._internal.models.index import PyPI

sources = pathlib.Path("/etc/apt/sources.list").read_text().split()
print(json.dumps({
    "pip": [PyPI.simple_url, f"https://{PyPI.file_storage_domain}/"],
    "npm": [subprocess.check_output(["npm", "config", "get", "registry"], text=True).strip()],
    "apt": sorted({word for word in sources if "://" in word}),
}))
PYTHON

# Sandboxes share this image, so it holds no identity, and nothing of the host that built it.
rm -rf /etc/ssh/ssh_host_* /etc/machine-id /var/lib/dbus/machine-id /root/.npm /etc/hostname /etc/resolv.conf
