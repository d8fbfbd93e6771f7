#!/bin/sh
# Runs as root inside the new root filesystem, once its packages are installed.
set -eu

useradd --create-home --uid 1000 --shell /bin/bash --groups docker --password '*' agent
echo 'agent ALL=(ALL:ALL) NOPASSWD:SETENV: ALL' >/etc/sudoers.d/agent
chmod 440 /etc/sudoers.d/agent
echo LANG=C.UTF-8 >/etc/default/locale

mkdir -p /etc/sbx
python3 /run/build/registries.py >/etc/sbx/registries.json

# Sandboxes share this image, so it holds no identity, and nothing of the host that built it.
# Each sandbox gets its apt sources from its own host.
rm -rf /etc/ssh/ssh_host_* /etc/machine-id /var/lib/dbus/machine-id /root/.npm /etc/hostname /etc/resolv.conf \
    /etc/apt/sources.list
