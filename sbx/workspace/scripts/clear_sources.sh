# Removes a repository and its files, but not those that it ignores. Folders stay: a container may have them mounted.
clear() (
    cd -- "$1"
    make_work /tmp/sbx-
    git ls-files -z --cached --others --exclude-standard >"$work/files"
    while IFS= read -rd '' path; do
        [[ -L $path || ! -e $path/.git ]] || clear "$path"
    done <"$work/files"
    # It fails for those folders.
    xargs -0r rm -f -- <"$work/files" 2>/dev/null || true
    rm -rf .git
)
clear "$1"
