# Takes objects from the archive on stdin, and makes the files those of one commit. Ignored files stay.
enter "$1"
before=$2 wanted=$3
tar -xm -C "$git_dir"
# With the files that were untracked in the index, git removes those that the commit lacks.
git read-tree "$before"
git update-index -q --refresh >/dev/null || true
git read-tree --reset -u "$wanted"
git update-ref HEAD "$wanted"
