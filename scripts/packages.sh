# Finding and installing the system packages of profiles/host-packages.txt. Part of setup.sh.

# Debian 12's own QEMU cannot save a machine with shared folders. Its backports meet these floors.
declare -A backport_floor=(
    [qemu-system-x86]=10 [qemu-system-common]=10 [qemu-system-data]=10 [qemu-utils]=10 [seabios]=1.16.3
    [qemu-system-arm]=10 [qemu-user]=10
    [libvirt-daemon-driver-qemu]=11 [libvirt-dev]=11
)
# Tests start private copies of these servers. Debian would start ones that listen on every interface.
declare -A unwanted_service=([docker-registry]=docker-registry [openssh-server]=ssh)

# Prints "NAME VERSION" for those that are installed.
installed_packages() {
    local name absent
    case $family in
    debian)
        dpkg-query --show --showformat '${Package} ${db:Status-Status} ${Version}\n' "$@" |
            sed -n 's/ installed \([0-9]*:\)\?/ /p'
        ;;
    arch) pacman -Q "$@" ;;
    fedora | suse)
        absent=$(LC_ALL=C rpm -q --whatprovides "$@") || true
        for name; do
            grep -qxF "no package provides $name" <<<"$absent" || echo "$name present"
        done
        ;;
    esac 2>/dev/null || true
}

# Of the installed package, or else of the one that apt offers. Nothing where there is neither.
debian_version() {
    local version
    [[ $family == debian ]] || return 0
    read -r _ version < <(installed_packages "$1") ||
        version=$(LC_ALL=C apt-cache policy "$1" 2>/dev/null | sed -n 's/^ *Candidate: \([0-9]*:\)\?\([0-9]\)/\2/p')
    echo "$version"
}

# Where the version is not known, the package is asked for: it is small, and starts nothing.
has_older_libvirt() {
    local version
    version=$(debian_version libvirt-daemon-driver-qemu)
    [[ $release != debian-12 ]] && is_older "${version:-0}" 11
}

# Fills `missing` with names, and `reason` with what each is for. Arguments: the purposes.
find_missing_packages() {
    local -A installed=() cell program=()
    local wanted=() purpose why entry name version
    declare -gA reason=()
    missing=()
    [[ -n $family ]] || return 0
    while IFS='|' read -r _ purpose 'cell[debian]' 'cell[fedora]' 'cell[arch]' 'cell[suse]' why; do
        [[ " $* " == *"$purpose"* ]] || continue
        for entry in ${cell[$family]}; do
            name=${entry%:*}
            if [[ -z ${reason[$name]:-} ]]; then wanted+=("$name") reason[$name]=${why# }; fi
            if [[ $entry == *:* ]]; then program[$name]=${entry#*:}; fi
        done
    done < <(grep '^[^#]' "$root/profiles/host-packages.txt")
    if [[ $release == debian-12 ]]; then
        for name in qemu-system-common qemu-system-data seabios; do wanted+=("$name") reason[$name]="is part of QEMU"; done
    fi
    while read -r name version; do installed[$name]=$version; done < <(installed_packages "${wanted[@]}")
    for name in "${wanted[@]}"; do
        if [[ -n ${program[$name]:-} ]]; then
            command -v "${program[$name]}" >/dev/null || missing+=("$name")
        elif [[ -z ${installed[$name]:-} ]] ||
            { is_backported "$name" && is_older "${installed[$name]}" "${backport_floor[$name]}"; }; then
            missing+=("$name")
        fi
    done
}

is_backported() {
    [[ $release == debian-12 && -n ${backport_floor[$1]:-} ]]
}

list_missing_packages() {
    local name backports=
    ((${#missing[@]})) || return 0
    echo "sbx will install these system packages:"
    for name in "${missing[@]}"; do
        printf '  %-36s%s\n' "$name" "${reason[$name]}"
        if is_backported "$name"; then backports=yes; fi
    done
    [[ -z $backports ]] || echo "QEMU and libvirt come from bookworm-backports, which is added to apt's sources if absent."
    [[ ! -e /run/ostree-booted ]] ||
        refuse "this system is immutable" "rpm-ostree install ${missing[*]}, restart, and run this again"
}

install_missing_packages() {
    case $family in
    debian) install_with_apt ;;
    fedora) as_root dnf install -y --setopt=install_weak_deps=False "${missing[@]}" ;;
    # Not -y: refreshing the lists without upgrading the whole system can break it.
    arch) as_root pacman -S --needed --noconfirm "${missing[@]}" ;;
    suse) as_root zypper --non-interactive install --no-recommends "${missing[@]}" ;;
    esac || fail "could not install ${missing[*]}" "fix what it says above, or upgrade the system, and run this again"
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
        -o DPkg::Lock::Timeout=300 "$@"
}

install_with_apt() {
    local plain=() backported=() name
    for name in "${missing[@]}"; do
        # Not --target-release, which would also replace systemd and libcurl.
        if is_backported "$name"; then backported+=("$name/bookworm-backports"); else plain+=("$name"); fi
    done
    refresh_package_lists
    if ((${#plain[@]})); then apt_install "${plain[@]}" || return; fi
    for name in "${plain[@]}"; do
        if [[ -n ${unwanted_service[$name]:-} && -d /run/systemd/system ]]; then
            as_root systemctl disable --now "${unwanted_service[$name]}".{service,socket} 2>/dev/null ||
                as_root systemctl disable --now "${unwanted_service[$name]}.service"
        fi
    done
    if ((${#backported[@]})); then
        enable_backports
        apt_install "${backported[@]}"
    fi
}
