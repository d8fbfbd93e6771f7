"""What makes the test host behave as another distribution would. Each is a script for its root."""

# AppArmor's own profile for bwrap, which Ubuntu loads from 25.04 on. Debian's kernel lacks the switch that
# denies user namespaces to all other programs, so a profile denies them to the two that sbx could use.
_UBUNTU = r"""
printf 'ID=ubuntu\nID_LIKE=debian\nVERSION_ID="25.04"\n' >/usr/lib/os-release
cd "$(mktemp -d)"
apt-get -qq update && apt-get -qq download apparmor-profiles && dpkg -x apparmor-profiles_*.deb .
install -m 644 usr/share/apparmor/extra-profiles/bwrap-userns-restrict /etc/apparmor.d/
cat >/etc/apparmor.d/no-userns <<'END'
abi <abi/4.0>,
profile no-userns /usr/bin/{python3.[0-9][0-9],unshare} flags=(attach_disconnected,mediate_deleted) {
  capability, network, unix, dbus, signal, ptrace, mqueue, io_uring, mount, umount, pivot_root,
  /{,**} rwlkm,
  /** pux,
  deny userns,
}
END
apparmor_parser -r /etc/apparmor.d/bwrap-userns-restrict /etc/apparmor.d/no-userns
"""
# rpm says that everything is installed, as it would after the set-up.
_NO_APT = r"""
printf 'ID=fedora\nVERSION_ID=43\n' >/usr/lib/os-release
rm -rf /usr/bin/apt /usr/bin/apt-* /usr/bin/dpkg /usr/bin/dpkg-* /usr/bin/mmdebstrap /usr/bin/newuidmap \
    /usr/bin/sqv /usr/bin/gpgv /etc/apt /usr/share/keyrings
printf '#!/bin/sh\n' >/usr/bin/rpm; chmod 755 /usr/bin/rpm
"""
# The options that came after 0.6.
_OLD_BWRAP = r"""
cat >/usr/local/bin/bwrap <<'END'
#!/bin/sh
for word; do
    case $word in --size | --*-userns* | --argv0 | --level-prefix | --*overlay*)
        echo "bwrap: Unknown option $word" >&2; exit 1 ;;
    esac
done
exec /usr/bin/bwrap "$@"
END
chmod 755 /usr/local/bin/bwrap
"""

CONDITIONS = {"ubuntu": _UBUNTU, "old-bwrap": _OLD_BWRAP, "no-apt": _NO_APT}
