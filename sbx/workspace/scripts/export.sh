# Prints what the repository holds, a line each, then "end" and a pack. The host's commits are on stdin.
# The other arguments are the submodules that the host asks about by themselves.
enter "$1"
shift
git cat-file --batch-check='%(objectname)' | sed '/ missing$/d' >"$work/known"
commit_files

{
    [[ -z $head ]] || echo "head $head"
    echo "files $files"
    git for-each-ref --format='%(objectname) %(refname)' refs/heads refs/tags |
        awk 'FILENAME != "-" { known[$1]; next } !($1 in known)' "$work/known" - |
        while read -r id name; do
            if [[ $name == refs/heads/* ]]; then
                echo "other $id ${name#refs/heads/}"
            elif [[ -n $(git rev-list -1 "$id" --not --branches --remotes $head) ]]; then
                echo "other $(git rev-parse "$id^{commit}") tag-${name#refs/tags/}"
            fi
        done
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

echo end
{
    cut -d' ' -f2 "$work/report"
    sed 's/^/^/' "$work/known"
} | git -c pack.useSparse=false pack-objects -q --revs --thin --delta-base-offset --missing=allow-promisor --stdout
