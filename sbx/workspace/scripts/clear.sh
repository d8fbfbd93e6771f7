# Empties the folder of an unfinished clone. With "keep", it first copies what is there, and prints where to.
root=$1 keep=$2
wait_for_earlier_seed
[[ -d $root && -n $(ls -A -- "$root") ]] || exit 0
if [[ -n $keep ]]; then
    kept=$(mktemp -d ~/unfinished-clone-XXXXXX)
    cp -ax -- "$root/." "$kept"
    echo "$kept"
fi
# Other shared folders may be mounted below it. They are not entered, and cannot be removed.
find "$root" -xdev -mindepth 1 -delete 2>/dev/null || [[ ! -e $root/.git ]] || fail "$root cannot be emptied"
