# What kind of host this is, whether sbx can work on it, and what root must change. Part of setup.sh.

bwrap_profile=/usr/share/apparmor/extra-profiles/bwrap-userns-restrict

# Sets `family` and `release`. Only this file counts: a Fedora that has apt installed is still Fedora.
read_os_release() {
    local names name
    read -r release names < <(
        source /etc/os-release 2>/dev/null || source /usr/lib/os-release 2>/dev/null || true
        echo "${ID:-linux}-${VERSION_ID:-} ${ID:-} ${ID_LIKE:-}"
    )
    family=
    for name in ${names//ubuntu/debian}; do
        case $name in debian | fedora | arch | suse) family=${family:-$name} ;; esac
    done
}

is_older() {
    [[ $1 != "$2" ]] && printf '%s\n' "$1" "$2" | sort --version-sort --check=quiet
}

# Ubuntu gives user namespaces only to programs whose AppArmor profile allows them.
is_restricted() {
    grep -qsx 1 /proc/sys/kernel/apparmor_restrict_unprivileged_userns
}

# The system's Python comes first: it is the one whose headers are installed.
find_python() {
    local python
    for python in /usr/bin/python3 python3 python3.{15,14,13,12,11}; do
        if "$python" -I -c "import $1, sys; sys.exit(sys.version_info < (3, 11))" 2>/dev/null; then
            echo "$python"
            return
        fi
    done
    return 1
}

can_virtualise() {
    if [[ $(uname -m) == aarch64 ]]; then [[ -e /dev/kvm ]]; else grep -qwE 'vmx|svm' /proc/cpuinfo; fi
}

# AppArmor may deny them to `unshare` and still allow them to bwrap, so there the try says nothing.
forbids_namespaces() {
    grep -qsx 0 /proc/sys/user/max_user_namespaces /proc/sys/kernel/unprivileged_userns_clone && return
    ! grep -qsx Y /sys/module/apparmor/parameters/enabled && command -v unshare >/dev/null &&
        ! unshare --user true 2>/dev/null
}

refuse() {
    fail "$1. Nothing was installed" "$2"
}

check_host() {
    local kernel qemu newer="upgrade to Ubuntu 24.04, Debian 12, or a current Fedora, Arch or openSUSE"
    [[ $(uname -m) == @(x86_64|aarch64) ]] || refuse "sbx cannot run on $(uname -m)" "use an x86-64 or arm64 host"
    kernel=$(uname -r)
    [[ $kernel != *-Microsoft ]] || refuse "this is WSL 1, which has no Linux kernel" "wsl --set-version NAME 2"
    ! is_older "${kernel%%-*}" 5.12 || refuse "sbx needs Linux 5.12, and this is $kernel" "$newer"
    if command -v python3 >/dev/null && ! find_python sys >/dev/null; then
        refuse "sbx needs Python 3.11, and this host has $(python3 --version)" "$newer"
    fi
    qemu=$(debian_version qemu-system-x86)
    [[ -z $qemu ]] || ! is_older "$qemu" 7.2 || refuse "sbx needs QEMU 7.2, and this host offers $qemu" "$newer"
    [[ $release != @(rhel|centos|rocky|almalinux|ol)-* ]] ||
        refuse "the QEMU of $release has no microvm machine" "use Fedora, or another of the hosts in docs/hosts.md"
    if forbids_namespaces; then
        refuse "this host forbids user namespaces, which confine QEMU" \
            "leave the container, or see \"User namespaces\" in docs/hosts.md"
    fi
    can_virtualise || echo "warning: this CPU offers no KVM, so sandboxes will be emulated: slow, and no boundary"
}

# At a desktop, logind has granted it already.
lacks_kvm_access() {
    [[ -e /dev/kvm && ! -w /dev/kvm ]] && can_virtualise
}

explain_grant_kvm_access() {
    echo "It will let $(id -un) use /dev/kvm: by the group \"kvm\", and until the next boot as its owner."
}

# The group counts only from the next login. An ACL would not last until then: udev clears those at each event
# of the device, and the kernel sends one whenever a virtual machine starts. No stock rule names an owner.
grant_kvm_access() {
    if getent group kvm >/dev/null; then as_root usermod -aG kvm "$(id -un)"; fi
    as_root chown "$(id -un)" /dev/kvm
}

# From 25.04 on, Ubuntu loads this very profile by itself.
lacks_bwrap_profile() {
    ((EUID != 0)) && is_restricted || return 1
    if command -v bwrap >/dev/null; then
        ! bwrap --unshare-user --unshare-net --ro-bind / / true 2>/dev/null
    else
        ! grep -qsE '^[^#]*/usr/bin/bwrap' /etc/apparmor.d/*
    fi
}

explain_load_bwrap_profile() {
    echo "It will add AppArmor's own profile for bwrap to /etc/apparmor.d. That lets bwrap make user namespaces,"
    echo "and leaves Ubuntu's restriction on for every other program."
}

load_bwrap_profile() {
    as_root install -m 644 "$bwrap_profile" /etc/apparmor.d/ &&
        as_root apparmor_parser -r "/etc/apparmor.d/${bwrap_profile##*/}" ||
        fail "the profile could not be loaded" "upgrade the package apparmor-profiles, and run this again"
}
