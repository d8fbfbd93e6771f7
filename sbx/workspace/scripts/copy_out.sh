# Prints an archive of a file or a folder, as its one entry at the top.
start=$1 source=$2
cd -- "$start" 2>/dev/null || [[ $source == [/~]* ]] || fail "there is no folder $start"
[[ $source != '~' && $source != '~/'* ]] || source=$HOME${source:1}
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
