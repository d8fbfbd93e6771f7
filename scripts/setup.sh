# Installs what a checkout needs. Sourced by the other scripts, which then call `set_up run` or `set_up test`.
# It writes only to stderr and never reads stdin: both streams belong to the command that follows.

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
venv=$root/.venv
source "$root/scripts/host.sh"
source "$root/scripts/packages.sh"

fail() {
    printf 'error: %s\nhint:  %s\n' "$1" "$2" >&2
    exit 1
}

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

ask_for_sudo() {
    local answer
    ((EUID != 0)) || return 0
    command -v sudo >/dev/null || fail "sudo is not installed" "have root do what is listed above"
    [[ -z ${SBX_SETUP_YES:-} ]] || return 0
    [[ -t 2 ]] && (: </dev/tty) 2>/dev/null ||
        fail "no terminal to ask on before using sudo" "set SBX_SETUP_YES=1, or do what is listed above"
    read -rp "Do this with sudo? [y/N] " answer </dev/tty || true
    [[ ${answer,,} =~ ^y(es)?$ ]] || fail "nothing was installed" "answer y, or do what is listed above"
}

# Everything that needs root: checked, listed and agreed to before any of it is done.
prepare_system() {
    local purposes=(run "$(uname -m)" "$1") changes=() change
    if [[ $1 == test-* ]]; then purposes+=(test); fi
    if lacks_kvm_access; then changes+=(grant_kvm_access); fi
    if lacks_bwrap_profile; then purposes+=(apparmor) changes+=(load_bwrap_profile); fi
    if has_older_libvirt; then purposes+=(old-libvirt); fi
    find_missing_packages "${purposes[@]}"
    if ((${#missing[@]} + ${#changes[@]})) || [[ ! -f $venv/sbx-installed ]]; then check_host; fi
    ((${#missing[@]} + ${#changes[@]})) || return 0

    list_missing_packages
    for change in "${changes[@]}"; do "explain_$change"; done
    ask_for_sudo
    if ((${#missing[@]})); then install_missing_packages; fi
    for change in "${changes[@]}"; do "$change"; done
}

# libvirt's Python module cannot be built against a later libvirt, which a rolling distribution soon has.
constraints() {
    local pinned system
    pinned=$(sed -n 's/^libvirt-python==\([0-9.]*\).*/\1/p' "$root/requirements.lock")
    system=$(pkg-config --modversion libvirt 2>/dev/null) || true
    if is_older "$pinned" "${system:-0}"; then grep -v '^libvirt-python==' "$root/requirements.lock"; else
        cat "$root/requirements.lock"
    fi
}

install_python_packages() {
    local stamp=$venv/sbx-installed target=$root kind=${1%%-*} wanted python
    wanted="$(cat "$root/pyproject.toml" "$root/requirements.lock" | cksum) $root"
    if [[ -x $venv/bin/python && -f $stamp ]]; then
        case $(<"$stamp") in "$wanted $kind" | "$wanted test") return 0 ;; esac
    fi
    # Absent, half made, moved, or left behind by a Python that has since been replaced.
    if ! "$venv/bin/pip" --version &>/dev/null; then
        python=$(find_python ensurepip) ||
            fail "sbx needs Python 3.11 or newer, with its venv module" "install one, and run this again"
        "$python" -I -m venv --clear "$venv"
    fi
    if [[ $kind == test ]]; then target+='[dev]'; fi
    echo "Installing Python packages into $venv"
    constraints >"$venv/constraints.txt"
    (cd "$venv" && "$venv/bin/python" -I -m pip install --quiet --disable-pip-version-check \
        --constraint constraints.txt --editable "$target") ||
        fail "pip could not install sbx" "fix what it says above; docs/hosts.md lists the system packages"
    echo "$wanted $kind" >"$stamp"
}

set_up() {
    [[ $OSTYPE == linux* ]] || fail "sbx needs Linux" "use a Linux machine, or WSL 2 on Windows"
    {
        flock 9
        read_os_release
        prepare_system "$1" 9<&-
        install_python_packages "$1" 9<&-
    } 9<"$root/scripts" </dev/null >&2
}

# libvirt waits until an ended QEMU has been reaped, and the init of a container or a CI runner may take seconds.
exec_python() {
    if command -v tini >/dev/null; then exec tini -s -- "$venv/bin/python" "$@"; fi
    exec "$venv/bin/python" "$@"
}
