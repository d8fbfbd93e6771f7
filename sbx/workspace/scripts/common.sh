# Goes before each of the other scripts, which have a function job_NAME for each job that the host can start.
# They run in the guest, and the host believes nothing that they print.
set -euo pipefail
unset GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE TAR_OPTIONS CDPATH
export LC_ALL=C GIT_TERMINAL_PROMPT=0

fail() {
    printf '%s\n' "$*" >&2
    exit 1
}

# Sets `work` to a new folder that goes when the script ends. SIGTERM may come at any time, also as the folder
# is made or removed, so the name is chosen first and the signal has a trap of its own.
make_work() {
    work=$1$SRANDOM$SRANDOM
    trap 'rm -rf "$work"' EXIT
    trap 'rm -rf "$work"; exit 143' TERM
    mkdir -m 700 -- "$work"
}
