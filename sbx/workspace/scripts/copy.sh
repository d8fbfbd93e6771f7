# The guest's side of `sbx cp`.

# Goes to the folder $1, and sets `path` to $2 with a leading ~ expanded.
start_at() {
    path=$2
    cd -- "$1" 2>/dev/null || [[ $path == [/~]* ]] || fail "there is no folder $1"
    [[ $path != '~' && $path != '~/'* ]] || path=$HOME${path:1}
}

# Unpacks the archive on stdin, whose one entry at the top is called "item", as `cp -r NAME TARGET` would.
job_copy_in() {
    start_at "$1" "$2"
    target=$path name=$3 kind=$4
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
}

# Prints an archive of a file or a folder, as its one entry at the top.
job_copy_out() {
    start_at "$1" "$2"
    source=$path
    [[ -e $source ]] || fail "there is no $source"
    source=$(realpath -- "$source" && echo .)
    source=${source%$'\n.'}
    if [[ -d $source ]]; then
        cd -- "$source"
        source=.
    else
        cd -- "${source%/*}/"
        source=./${source##*/}
    fi
    # Status 1 says only that a file changed while it was read.
    tar -c --format=posix --hard-dereference --no-unquote -- "$source" || (($? == 1))
}
