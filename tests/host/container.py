"""The test host's disk, booted as a container: its own systemd, logind and users, on this machine's kernel.

It runs at full speed, but has no AppArmor, and shares this machine's network.
"""

import subprocess

from tests.host.disk import FOLDER, SUDO

# Where the host finds this machine's loopback.
GATEWAY = "127.0.0.1"
# nspawn hides parts of /proc, and bubblewrap may mount a new one only if a whole one is mounted somewhere.
# The generator would look for a hypervisor's socket. Status 133 is nspawn's for a reboot.
_BOOT = """
disk=$0 root=$1 port=$2 kvm=$3
mount -o loop "$disk" "$root"
cd "$root/etc"
echo 'proc /run/whole-proc proc defaults 0 0' >fstab
echo "ListenAddress 127.0.0.1:$port" >ssh/sshd_config.d/loopback.conf
[ -z "$kvm" ] || echo 'c /dev/kvm 0660 root kvm - 10:232' >tmpfiles.d/kvm.conf
mkdir -p systemd/system-generators
ln -sf /dev/null systemd/system-generators/systemd-ssh-generator
ln -sf /dev/null systemd/system/systemd-networkd.service
set +e
export SYSTEMD_NSPAWN_UNIFIED_HIERARCHY=1
while
    systemd-nspawn --boot --directory "$root" --machine test-host --register=no --keep-unit \
        --resolv-conf=replace-host --link-journal=no --console=read-only
    [ $? = 133 ]
do :; done
"""


def command(base, port, kvm):
    """The words that boot a new copy of the disk."""
    copy, root = FOLDER / "copy.raw", FOLDER / "mounted"
    root.mkdir(exist_ok=True)
    copy.unlink(missing_ok=True)
    subprocess.run(["cp", "--reflink=auto", base, copy], check=True)
    subprocess.run([*SUDO, "true"], check=True)  # it boots in the background, where sudo cannot ask
    return [*SUDO, "unshare", "--mount", "sh", "-ec", _BOOT, copy, root, str(port), "yes" if kvm else ""]
