# Runs as root in the two guests of an upgrade.
set -euo pipefail
cd /
# Docker's layers keep their deletions as devices and extended attributes.
exactly=(--numeric-owner --acls --xattrs --xattrs-include='*' --sparse -b 128)

# Databases in containers get to end cleanly, and are still marked as running afterwards.
stop_docker() {
    group=/sys/fs/cgroup/work/docker
    pkill --cgroup /work/docker -x sh || true
    pkill -x dockerd || true
    timeout 120 pidwait -x dockerd || true
    echo 1 >$group/cgroup.kill
    [[ ! -d ${group%/*}/containers ]] || echo 1 >${group%/*}/containers/cgroup.kill
}

# All but the system. A folder that sbx made above the workspace may hold worktrees.
own_paths() {
    shopt -s nullglob dotglob
    for path in *; do
        case $path in
        bin | boot | dev | etc | lib | lib64 | lost+found | opt | proc | run | sbin | sys | usr | var) ;;
        .cargo | vmlinuz* | initrd.img*) ;;
        *) printf '%s\0' "$path" ;;
        esac
    done
    path=$1
    while [[ $(stat -c %U -- "${path%/*}/") == agent ]]; do path=${path%/*}; done
    for path in var/tmp var/lib/{docker,containerd,sbx,sbx-local} etc/sbx/npm-logins "${path#/}"; do
        [[ ! -e $path ]] || printf '%s\0' "$path"
    done
}

case $1 in
packages)
    apt-mark showmanual | grep -v '^linux-image-[0-9]'
    ;;
pack)
    stop_docker
    # A path that is below an earlier one would be packed twice.
    own_paths "$2" | sort -zu | python3 -c 'if 1:
        import sys
        paths = sys.stdin.buffer.read().split(b"\0")[:-1]
        tops = (path for path in paths if not any(path.startswith(other + b"/") for other in paths))
        sys.stdout.buffer.write(b"\0".join(tops))' |
        tar -c "${exactly[@]}" --one-file-system --warning=no-file-ignored --null --verbatim-files-from -T -
    ;;
unpack)
    stop_docker
    rm -rf --one-file-system /var/lib/docker /var/lib/containerd
    tar -xp "${exactly[@]}" --warning=no-timestamp
    cat >/dev/null
    # A sync's index holds only for the folder with that inode, and its digests for the files with theirs.
    python3 -c 'if 1:
        import json, pathlib
        for index in pathlib.Path("/var/lib/sbx-local").glob("*.sync/index.json"):
            moved = {"top": index.parent.with_suffix("").stat().st_ino, "known": {}}
            index.write_text(json.dumps(json.loads(index.read_bytes()) | moved))'
    ;;
esac
