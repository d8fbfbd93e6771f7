"""The test host's disks. They are made in a chroot, which is many times quicker than the emulated machine."""

import os
import subprocess

from sbx.images import mirror
from tests.support.cli import CACHE, REPOSITORY

SUITE = os.environ.get("SBX_TEST_SUITE", "trixie")
FOLDER = CACHE.with_name("sbx-test-host") / SUITE
KEY = FOLDER / "key"
USER = "dev"
SUDO = ["sudo"] if os.geteuid() else []

# A server as its installer leaves it, plus git. Nothing here is for sbx, and the user is not in "kvm".
_STOCK = """
    systemd-sysv udev dbus dbus-user-session libpam-systemd polkitd apparmor linux-image-amd64 initramfs-tools
    kmod openssh-server sudo iproute2 procps curl openssl ca-certificates git e2fsprogs btrfs-progs dosfstools
"""
_CONFIGURE = rf"""
useradd --create-home --uid 1000 --shell /bin/bash --groups sudo {USER}
: >/etc/subuid; : >/etc/subgid
echo '{USER} ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/{USER}
install -d -o {USER} -g {USER} /home/{USER}/.ssh /home/{USER}/sbx
install -o {USER} /key.pub /home/{USER}/.ssh/authorized_keys
echo test-host >/etc/hostname
echo '127.0.0.1 localhost test-host' >/etc/hosts
printf '[Match]\nName=en*\n[Network]\nDHCP=ipv4\n' >/etc/systemd/network/nat.network
systemctl enable systemd-networkd
systemctl mask apt-daily.timer apt-daily-upgrade.timer tmp.mount
echo '/dev/vda / ext4 discard,noatime 0 0' >/etc/fstab
update-ca-certificates
printf '[global]\ncert = /etc/ssl/certs/ca-certificates.crt\n' >/etc/pip.conf
"""
_SET_UP = f"""
cd /home/{USER}/sbx
printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d; chmod 755 /usr/sbin/policy-rc.d
source scripts/setup.sh
read_os_release
find_missing_packages run test
((${{#missing[@]}} == 0)) || install_missing_packages
install_python_packages test
rm /usr/sbin/policy-rc.d
usermod -aG kvm {USER}
chown -R {USER}: /home/{USER}
"""
_SET_UP_READS = ("pyproject.toml", "requirements.lock", "profiles/host-packages.txt")
_CHROOT = 'mount -t proc proc "$0/proc"; mount --rbind /dev "$0/dev"; exec chroot "$0" bash -ec "$1"'


def _as_root(*words, **how):
    subprocess.run([*SUDO, *map(str, words)], check=True, **how)


def _chroot(root, script):
    _as_root("cp", "--dereference", "/etc/resolv.conf", root / "etc/resolv.conf")
    clean = ["env", "-i", "PATH=/usr/sbin:/usr/bin", "HOME=/root", "LANG=C.UTF-8"]
    _as_root(*clean, "unshare", "--mount", "sh", "-ec", _CHROOT, root, script)
    _as_root("tee", root / "etc/resolv.conf", input=b"nameserver 10.0.2.3\n", stdout=subprocess.DEVNULL)


def checkout():
    """The working tree as a tar archive, with what is not committed yet."""
    listed = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listed, cwd=REPOSITORY)
    pack = ["tar", "-c", "--null", "--ignore-failed-read", "-T", "-"]
    return subprocess.check_output(pack, cwd=REPOSITORY, input=names)


def _write(root, disk):
    draft = disk.with_suffix(".draft")
    draft.unlink(missing_ok=True)
    draft.touch()
    _as_root("mke2fs", "-q", "-t", "ext4", "-d", root, draft, "60G")
    draft.rename(disk)


def _install_stock(root):
    _as_root("rm", "-rf", "--one-file-system", root)
    include = f"--include={','.join(_STOCK.split())}"
    _as_root("mmdebstrap", "--variant=minbase", include, SUITE, root, mirror.require().main)
    # A network that inspects TLS is the test host's network too.
    _as_root("cp", "-rT", "/usr/local/share/ca-certificates", root / "usr/local/share/ca-certificates")
    _as_root("cp", KEY.with_suffix(".pub"), root)
    _chroot(root, _CONFIGURE)
    for name in ("vmlinuz", "initrd.img"):
        _as_root("install", "-m", "644", root / name, FOLDER / name)


def _built():
    """The images and agents of this machine's tests. Templates are made anew over there."""
    return [each for name in ("images", "layers") for each in sorted((CACHE / "sbx" / name).glob("[!.]*"))]


def _make_ready(root):
    home = root / "home" / USER
    _as_root("tar", "-x", "-C", home / "sbx", input=checkout())
    _as_root("rm", "-rf", home / ".cache/sbx-tests")
    for each in _built():
        _as_root("mkdir", "-p", folder := home / ".cache/sbx-tests/sbx" / each.parent.name)
        _as_root("cp", "-a", each, folder)
    _chroot(root, _SET_UP)


def ensure(kind):
    """`stock` has nothing of sbx's. `ready` is set up, and has what the tests here have built."""
    disk, root = FOLDER / f"{kind}.raw", FOLDER / "root"
    inputs = [_STOCK, _CONFIGURE]
    if kind == "ready":
        inputs += [(REPOSITORY / name).read_text() for name in _SET_UP_READS] + [
            each.name for each in _built()
        ]
    stamp, wanted = disk.with_suffix(".inputs"), "\n".join(inputs)
    if stamp.exists() and stamp.read_text() == wanted:
        return disk
    FOLDER.mkdir(parents=True, exist_ok=True)
    stamp.unlink(missing_ok=True)
    if not KEY.exists():
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", KEY], check=True)
    if kind == "stock":
        _install_stock(root)
    else:
        ensure("stock")
        _make_ready(root)
    _write(root, disk)
    stamp.write_text(wanted)
    return disk
