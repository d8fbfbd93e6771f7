# Unpacks the archive on stdin, whose one entry at the top is called "item", as `cp -r NAME TARGET` would.
start=$1 target=$2 name=$3 kind=$4
cd -- "$start" 2>/dev/null || [[ $target == [/~]* ]] || fail "there is no folder $start"
[[ $target != '~' && $target != '~/'* ]] || target=$HOME${target:1}
if [[ -d $target || $target == */ ]]; then
    target=$target/$name
fi
target=$(realpath -m -- "$target" && echo .)
target=${target%$'\n.'}
if [[ $kind == folder ]]; then
    [[ ! -e $target || -d $target ]] || fail "$target is not a folder"
    mkdir -p -- "$target"
    tar -xp --no-same-owner --warning=no-timestamp --strip-components=1 -C "$target"
else
    [[ ! -d $target ]] || fail "$target is a folder"
    mkdir -p -- "${target%/*}/"
    make_work "${target%/*}/.sbx-"
    tar -xp --no-same-owner --warning=no-timestamp -C "$work"
    mv -fT -- "$work/item" "$target"
fi
