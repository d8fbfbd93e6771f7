# Prints what the repository holds, a line each, then "end" and a pack. The host's commits are on stdin.
# The other arguments are the submodules that the host asks about by themselves.
enter "$1"
shift
git cat-file --batch-check='%(objectname)' | sed '/ missing$/d' >"$work/known"
[[ ! -f $git_dir/index ]] || cp -p "$git_dir/index" "$work/index"
staged=$(GIT_INDEX_FILE=$work/index git write-tree --missing-ok 2>/dev/null) || true # fails during a conflict
commit_files

# Prints a commit of the index, if that has content which is not in HEAD, the files, or what the host had staged.
only_staged() {
    local trees=("${head:-$(git mktree </dev/null)}" "$files") tree
    [[ -n $staged ]] || return 0
    if [[ -f $git_dir/sbx-staged ]] && git cat-file -e "$(<"$git_dir/sbx-staged")" 2>/dev/null; then
        trees+=("$(<"$git_dir/sbx-staged")")
    fi
    for tree in "${trees[@]}"; do
        git diff-tree -r --name-only --diff-filter=d --ignore-submodules "$tree" "$staged"
    done | awk -v all="${#trees[@]}" '++seen[$0] == all { found = 1 } END { exit !found }' || return 0
    # With a fixed date it is the same commit next time, so the host can tell that it has it.
    GIT_AUTHOR_DATE=2000-01-01T00:00Z GIT_COMMITTER_DATE=2000-01-01T00:00Z \
        git -c user.name=sbx -c user.email=sbx@localhost commit-tree -m "Staged changes" ${head:+-p "$head"} "$staged"
}

{
    [[ -z $head ]] || echo "head $head"
    echo "files $files"
    git for-each-ref --format='%(objectname) %(refname)' |
        awk 'FILENAME != "-" { known[$1]; next } !($1 in known) && $2 !~ /^refs\/(remotes|prefetch|stash$)/' \
            "$work/known" - |
        while read -r id name; do
            if [[ $name == refs/heads/* ]]; then
                echo "other $id ${name#refs/heads/}"
            elif [[ -n $(git rev-list -1 "$id" --not --branches --remotes $head) ]]; then
                name=${name/#refs\/tags\//tag-}
                echo "other $(git rev-parse "$id^{commit}") ${name#refs/}"
            fi
        done
    only_staged | sed 's/.*/other & staged changes/'
    git stash list --format='other %H stash-%h'
} >"$work/report"
cat "$work/report"

# Repositories and worktrees with work of their own, which a pull cannot bring.
{
    sed -zn 's,/$,,p' "$work/others"
    GIT_INDEX_FILE=$work/index git ls-files -sz | sed -zn 's/^160000 [^\t]*\t//p'
    git worktree list --porcelain -z | sed -zn 's/^worktree //p'
} | while IFS= read -rd '' place; do
    for known in . "$@"; do
        [[ ! $place -ef $known ]] || continue 2
    done
    [[ -e $place/.git ]] || continue
    own=(--all --not --remotes)
    [[ ! $(git -C "$place" rev-parse --path-format=absolute --git-common-dir) -ef $git_dir ]] ||
        own=(HEAD --not --branches --remotes)
    if [[ -n $(git -C "$place" status --porcelain 2>&1)$(git -C "$place" rev-list -1 "${own[@]}" 2>&1) ]]; then
        place=$(realpath -- "$place")
        echo "stray ${place//$'\n'/?}"
    fi
done
for place in ~/unfinished-clone-*; do
    [[ ! -e $place ]] || echo "stray $place"
done

echo end
{
    cut -d' ' -f2 "$work/report"
    sed 's/^/^/' "$work/known"
} | git -c pack.useSparse=false pack-objects -q --revs --thin --delta-base-offset --missing=allow-promisor --stdout
