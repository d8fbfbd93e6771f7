#!/bin/sh
# Turns the unpacked base packages into a whole system, and writes that to /run/out/root.raw.
# It runs in a jail whose root is the new system. Arguments: the packages to add.
set -eu

# The jail has one user and no privilege. fakeroot remembers each file's owner, and tells mke2fs.
ulimit -n 1024
key=$(/run/seed/usr/bin/faked-sysv)
cp /run/seed/usr/lib/*/libfakeroot/libfakeroot-sysv.so /run/fakeroot.so
export FAKEROOTKEY="${key%:*}" FAKEROOTDONTTRYCHOWN=1 LD_PRELOAD=/run/fakeroot.so
export DEBIAN_FRONTEND=noninteractive INITRD=No

exec sh -eus -- "$@" <<'AS_ROOT'
printf '%s\n' force-unsafe-io 'path-exclude=/usr/share/doc/*' 'path-include=/usr/share/doc/*/copyright' \
    'path-exclude=/usr/share/locale/*' >/etc/dpkg/dpkg.cfg.d/sbx
printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
chmod 755 /usr/sbin/policy-rc.d
echo '# The initramfs mounts the root disk.' >/etc/fstab

xargs -a /run/packages/base dpkg --install --force-depends
apt-get update </dev/null
apt-get install --yes -o APT::Status-Fd=3 -o Dpkg::Use-Pty=0 "$@" </dev/null 3>&1
sh /run/build/customize.sh </dev/null
rm -rf /usr/sbin/policy-rc.d /var/lib/apt/lists/* /var/cache/apt/* /var/log/apt/* /var/log/dpkg.log /tmp/*
chmod 1777 /tmp

echo disk:
mke2fs -q -t ext4 -m 1 -E assume_storage_prezeroed=1,root_owner=0:0 -d /run/root /run/out/root.raw
AS_ROOT
