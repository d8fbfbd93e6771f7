# Takes the host's commits from the archive on stdin, merges one of them, and prints how that went.
enter "$1"
wanted=$2 label=$3
tar -xm -C "$git_dir"
mv "$git_dir/sbx-refs" "$work/refs"

declare -A before now
while read -r id name; do before[$name]=$id; done < <(git for-each-ref --format='%(objectname) %(refname)')
while read -r id name; do now[$name]=$id; done <"$work/refs"
for name in "${!before[@]}"; do
    [[ $name != refs/remotes/host/* || -n ${now[$name]-} ]] || echo "delete $name"
done | git update-ref --no-deref --stdin
for name in "${!now[@]}"; do
    id=${now[$name]} old=${before[$name]-}
    if [[ $id == "$old" ]]; then
        continue
    elif [[ $name == refs/remotes/host/* ]]; then
        git update-ref --no-deref "$name" "$id"
    elif [[ $name == refs/heads/* ]]; then
        # A branch follows the host's unless it was moved here. Git refuses to move one that is checked out.
        [[ $old != "${before[refs/remotes/host/${name#refs/heads/}]-}" ]] ||
            git branch -qf -- "${name#refs/heads/}" "$id" 2>/dev/null || true
    elif [[ -z $old ]] || { [[ $name != refs/tags/* ]] && git merge-base --is-ancestor "$old" "$id"; }; then
        git update-ref --no-deref "$name" "$id" 2>/dev/null || true
    fi
done

finish() {
    echo "$1"
    exit
}

[[ -n $wanted ]] || finish fetched
[[ -z $head ]] || ! git merge-base --is-ancestor "$wanted" "$head" || finish current
for sign in MERGE_HEAD CHERRY_PICK_HEAD REVERT_HEAD BISECT_LOG rebase-merge rebase-apply; do
    [[ ! -e $git_dir/$sign ]] || finish busy
done
[[ -z $(git ls-files --unmerged) ]] || finish busy

# Both merges are worked out before any file is touched, so a conflict changes nothing.
merged() { git merge-tree --write-tree --no-messages --allow-unrelated-histories "$1" "$2"; }
target=$wanted
if [[ -n $head ]] && ! git merge-base --is-ancestor "$head" "$wanted"; then
    tree=$(merged "$head" "$wanted") || finish conflict
    git var GIT_COMMITTER_IDENT &>/dev/null || export GIT_{AUTHOR,COMMITTER}_{NAME=sbx,EMAIL=sbx@localhost}
    target=$(git commit-tree -p "$head" -p "$wanted" -m "Merge the host's $label" "$tree")
fi
commit_files
tree=$(merged "$files" "$target") || finish conflict
GIT_INDEX_FILE=$work/index git read-tree -m -u "$files" "$tree" || finish conflict
git update-ref -m "sbx push" HEAD "$target" "$head"
git read-tree -m -i $head "$target" 2>/dev/null || git read-tree --reset "$target"
# Entering the files anew is what tells git that a large file matches its pointer.
git diff-tree -r -z --name-only --diff-filter=AM "$files" "$tree" >"$work/changed"
git diff-tree -r -z --name-only "$target" "$tree" >"$work/uncommitted"
comm -z23 <(sort -z "$work/changed") <(sort -z "$work/uncommitted") |
    git update-index -z --stdin 2>/dev/null || true
git update-index -q --refresh >/dev/null || true
finish merged
