# Prints an archive of those Git LFS objects named on stdin that are here.
enter "$1"
cd "$git_dir"
while read -r path; do
    [[ ! -f $path ]] || echo "$path"
done | tar -c --dereference --hard-dereference -T -
