# Goes before each of the other scripts. They run in the guest, and the host believes nothing that they print.
set -euo pipefail
unset GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE TAR_OPTIONS CDPATH
export LC_ALL=C GIT_TERMINAL_PROMPT=0

# No hook runs, and a large file that did not come along stays a pointer instead of being downloaded.
git() {
    command git -c core.hooksPath=/dev/null -c core.fsmonitor=false -c gc.auto=0 -c maintenance.auto=false \
        -c core.ignoreStat=false -c commit.gpgSign=false \
        -c lfs.url=file:///dev/null -c lfs.skipDownloadErrors=true "$@"
}

fail() {
    printf '%s\n' "$*" >&2
    exit 1
}

# An interrupted one may still be ending.
wait_for_earlier_seed() {
    exec 9<~
    flock 9
}

# Sets `work` to a new folder that goes when the script ends. SIGTERM may come at any time, also as the folder
# is made or removed, so the name is chosen first and the signal has a trap of its own.
make_work() {
    work=$1$SRANDOM$SRANDOM
    trap 'rm -rf "$work"' EXIT
    trap 'rm -rf "$work"; exit 143' TERM
    mkdir -m 700 -- "$work"
}

enter() {
    cd -- "$1" 2>/dev/null && [[ -e .git ]] || fail "$1 is no longer a repository"
    git_dir=$(git rev-parse --absolute-git-dir)
    make_work "$git_dir/sbx-"
    head=$(git rev-parse -q --verify HEAD) || true
}

# Sets `files` to a commit of the working files, and leaves their index in $work. The real index is untouched.
commit_files() {
    [[ ! -f $git_dir/index ]] || cp -p "$git_dir/index" "$work/index"
    local -x GIT_INDEX_FILE=$work/index
    # git does not look at files with these flags. One that a sparse checkout left out keeps its flag.
    git ls-files -zv >"$work/flags"
    sed -zn 's/^[a-z] //p' "$work/flags" | git update-index -z --no-assume-unchanged --stdin
    sed -zn 's/^[Ss] //p' "$work/flags" | while IFS= read -rd '' path; do
        [[ ! -e $path && ! -L $path ]] || printf '%s\0' "$path"
    done | git update-index -z --no-skip-worktree --stdin
    git add --update --sparse
    git ls-files -z --others --exclude-standard >"$work/others"
    sed -z '/\/$/d' "$work/others" | git update-index -z --add --remove --replace --stdin
    files=$(git -c user.name=sbx -c user.email=sbx@localhost commit-tree -m files ${head:+-p "$head"} \
        "$(git write-tree --missing-ok)")
}
