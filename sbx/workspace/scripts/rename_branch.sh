# Gives a fork a branch of its own, where its parent stood.
enter "$1"
old=$2 new=$3
if [[ $(git symbolic-ref -q HEAD) == "refs/heads/$old" ]]; then
    git branch -M "$new"
elif [[ ! -e $git_dir/rebase-merge && ! -e $git_dir/rebase-apply ]]; then
    [[ -z $head ]] || git update-ref "refs/heads/$new" "$head"
    git symbolic-ref HEAD "refs/heads/$new"
elif [[ -n $head ]]; then
    git update-ref "refs/heads/$new" "$head"
    for name in "$git_dir"/rebase-{merge,apply}/head-name; do
        if [[ -f $name ]]; then
            git update-ref "refs/heads/$new" "$(<"${name%/*}/orig-head")"
            echo "refs/heads/$new" >"$name"
        fi
    done
fi
