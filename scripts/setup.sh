# Installs what a checkout needs. Sourced by the other scripts, which then call `set_up run` or `set_up test`.
# It writes only to stderr and never reads stdin: both streams belong to the command that follows.

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
venv=$root/.venv

# Each entry is a package. "NAME>=VERSION" is a floor that applies on Debian 12, where backports meet it.
# "NAME:PROGRAM" is satisfied by that program, wherever it came from.
virtualisation=(
    {qemu-system-x86,qemu-system-common,qemu-system-data,qemu-utils}'>=1:10' 'seabios>=1.16.3'
    {libvirt-daemon-driver-qemu,libvirt-dev}'>=11'
)
for_running=(
    bubblewrap ca-certificates debian-archive-keyring e2fsprogs gcc git libc6-dev mmdebstrap pkg-config:pkg-config
    python3-dev python3-venv uidmap
)
for_testing=(
    curl dbus docker-registry fish git-lfs gnome-keyring libxml2-utils man-db nodejs:node npm:npm
    openssh-client openssh-server procps zsh default-jre-headless:java jq openssl tini
)
# Tests start private copies of these servers. The system-wide ones would listen on every interface.
declare -A unwanted_service=([docker-registry]=docker-registry [openssh-server]=ssh)

fail() {
    printf 'error: %s\nhint:  %s\n' "$1" "$2" >&2
    exit 1
}

is_debian_12() {
    grep -qx 'ID=debian' /etc/os-release && grep -qx 'VERSION_CODENAME=bookworm' /etc/os-release
}

# Prints the names of those entries that are not satisfied.
missing_packages() {
    local -A installed
    local entry name state version
    while read -r name state version; do
        if [[ $state == installed ]]; then installed[$name]=$version; fi
    done < <(dpkg-query --show --showformat '${Package} ${db:Status-Status} ${Version}\n' "${@%%[>:]*}" 2>/dev/null)
    for entry; do
        name=${entry%%[>:]*}
        version=${installed[$name]:-}
        if [[ $entry == *'>='* ]] && is_debian_12; then
            dpkg --compare-versions "$version" ge "${entry#*>=}" || echo "$name"
        elif [[ $entry == "$name":* ]]; then
            command -v "${entry#*:}" >/dev/null || echo "$name"
        elif [[ -z $version ]]; then
            echo "$name"
        fi
    done
}

# Older libvirt keeps a module that disk snapshots need in the daemon's package, which starts no daemon.
has_older_libvirt() {
    local version
    version=$(dpkg-query --show --showformat '${Version}' libvirt-daemon-driver-qemu 2>/dev/null) || true
    [[ -n $version ]] ||
        version=$(LC_ALL=C apt-cache policy libvirt-daemon-driver-qemu | sed -n 's/^ *Candidate: \([0-9]\)/\1/p')
    [[ -n $version ]] && dpkg --compare-versions "$version" lt 11
}

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

ask_for_sudo() {
    local answer
    ((EUID != 0)) || return 0
    command -v sudo >/dev/null || fail "sudo is not installed" "have root install the packages above"
    [[ -z ${SBX_SETUP_YES:-} ]] || return 0
    [[ -t 2 ]] && (: </dev/tty) 2>/dev/null ||
        fail "no terminal to ask on before using sudo" "set SBX_SETUP_YES=1, or install the packages above"
    read -rp "Install them with sudo? [y/N] " answer </dev/tty || true
    [[ ${answer,,} =~ ^y(es)?$ ]] || fail "nothing was installed" "answer y, or install the packages above"
}

refresh_package_lists() {
    # One unreachable third-party source must not stop the set-up. A list that matters fails the install.
    as_root apt-get update -qq || echo "warning: some package lists could not be fetched" >&2
}

mirror_of() {
    apt-get indextargets --format '$(REPO_URI)' 'Identifier: Packages' "Codename: $1" "Label: $2" | sed -n 1p
}

enable_backports() {
    local mirror sources=/etc/apt/sources.list.d/sbx-backports.sources
    [[ -z $(mirror_of bookworm-backports 'Debian Backports') ]] || return 0
    mirror=$(mirror_of bookworm Debian)
    [[ -n $mirror ]] || fail "apt lists no mirror of Debian 12" "add bookworm-backports to apt's sources"
    printf '%s\n' 'Types: deb' "URIs: $mirror" 'Suites: bookworm-backports' 'Components: main' \
        'Signed-By: /usr/share/keyrings/debian-archive-keyring.gpg' | as_root tee "$sources" >/dev/null
    as_root chmod 644 "$sources"
    refresh_package_lists
    if [[ -z $(mirror_of bookworm-backports 'Debian Backports') ]]; then
        as_root rm "$sources"
        fail "this machine's mirror has no bookworm-backports" "add a source that has, or upgrade to Debian 13"
    fi
}

apt_install() {
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends --no-remove \
        -o DPkg::Lock::Timeout=300 "$@" || fail "apt could not install $*" "mend what it says above, and run this again"
}

install_system_packages() {
    local wanted=("${for_running[@]}") plain backported=() name
    command -v dpkg-query >/dev/null || return 0
    if [[ $1 == test ]]; then wanted+=("${for_testing[@]}"); fi
    if is_debian_12; then
        mapfile -t backported < <(missing_packages "${virtualisation[@]}")
    else
        wanted+=("${virtualisation[@]}")
        if has_older_libvirt; then wanted+=(libvirt-daemon); fi
    fi
    mapfile -t plain < <(missing_packages "${wanted[@]}")
    ((${#plain[@]} + ${#backported[@]})) || return 0

    echo "sbx needs these system packages:"
    if ((${#plain[@]})); then echo "  ${plain[*]}"; fi
    if ((${#backported[@]})); then
        echo "  ${backported[*]} (from bookworm-backports, which is added to apt's sources if absent)"
    fi
    ask_for_sudo
    refresh_package_lists
    if ((${#plain[@]})); then apt_install "${plain[@]}"; fi
    for name in "${plain[@]}"; do
        if [[ -n ${unwanted_service[$name]:-} && -d /run/systemd/system ]]; then
            as_root systemctl disable --now "${unwanted_service[$name]}".{service,socket} 2>/dev/null ||
                as_root systemctl disable --now "${unwanted_service[$name]}.service"
        fi
    done
    if ((${#backported[@]})); then
        enable_backports
        # Not --target-release, which would also replace systemd and libcurl.
        apt_install "${backported[@]/%//bookworm-backports}"
    fi
}

# The system's Python comes first: it is the one whose headers were just installed.
find_python() {
    local python
    for python in /usr/bin/python3 python3 python3.{14,13,12,11}; do
        if "$python" -I -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$python"
            return
        fi
    done
    fail "sbx needs Python 3.11 or newer, with its venv module" "install one, and run this again"
}

install_python_packages() {
    local stamp=$venv/sbx-installed target=$root wanted python
    wanted="$(cat "$root/pyproject.toml" "$root/requirements.lock" | cksum) $root"
    if [[ -x $venv/bin/python && -f $stamp ]]; then
        case $(<"$stamp") in "$wanted $1" | "$wanted test") return 0 ;; esac
    fi
    # Absent, half made, moved, or left behind by a Python that has since been replaced.
    if ! "$venv/bin/pip" --version &>/dev/null; then
        python=$(find_python) || exit
        "$python" -I -m venv --clear "$venv"
    fi
    if [[ $1 == test ]]; then target+='[dev]'; fi
    echo "Installing Python packages into $venv"
    (cd "$root" && "$venv/bin/python" -I -m pip install --quiet --disable-pip-version-check \
        --constraint requirements.lock --editable "$target") ||
        fail "pip could not install sbx" "mend what it says above; the README lists the system packages"
    echo "$wanted $1" >"$stamp"
}

set_up() {
    {
        flock 9
        install_system_packages "$1" 9<&-
        install_python_packages "$1" 9<&-
    } 9<"$root/scripts" </dev/null >&2
}

# libvirt waits until an ended QEMU has been reaped, and the init of a container or a CI runner may take seconds.
exec_python() {
    if command -v tini >/dev/null; then exec tini -s -- "$venv/bin/python" "$@"; fi
    exec "$venv/bin/python" "$@"
}
