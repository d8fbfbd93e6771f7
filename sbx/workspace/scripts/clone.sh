# Making a clone, sending it the host's commits, and reading its work.

# No hook runs, and a large file that did not come along stays a pointer instead of being downloaded.
git() {
    command git -c core.hooksPath=/dev/null -c core.fsmonitor=false -c gc.auto=0 -c maintenance.auto=false \
        -c core.ignoreStat=false -c commit.gpgSign=false \
        -c lfs.url=file:///dev/null -c lfs.skipDownloadErrors=true "$@"
}

# An interrupted one may still be ending.
wait_for_earlier_seed() {
    exec 9<~
    flock 9
}

enter() {
    cd -- "$1" 2>/dev/null && [[ -e .git ]] || fail "$1 is no longer a repository"
    git_dir=$(git rev-parse --absolute-git-dir)
    make_work "$git_dir/sbx-"
    head=$(git rev-parse -q --verify HEAD) || true
}

# Whether git is half way through something, so that the files may be old ones or hold conflict markers.
is_busy() {
    local sign
    for sign in MERGE_HEAD CHERRY_PICK_HEAD REVERT_HEAD BISECT_LOG rebase-merge rebase-apply; do
        [[ ! -e $git_dir/$sign ]] || return 0
    done
    [[ -n $(git ls-files --unmerged) ]]
}

# Sets `files` to a commit of the working files, and leaves their index in $work. The real index is untouched.
commit_files() {
    [[ ! -f $git_dir/index ]] || cp -p "$git_dir/index" "$work/index"
    local -x GIT_INDEX_FILE=$work/index
    # git does not look at files with these flags. One that a sparse checkout left out keeps its flag.
    git ls-files -zv >"$work/flags"
    sed -zn 's/^[a-z] //p' "$work/flags" | git update-index -z --no-assume-unchanged --stdin
    sed -zn 's/^[Ss] //p' "$work/flags" | while IFS= read -rd '' path; do
        [[ ! -e $path && ! -L $path ]] || printf '%s\0' "$path"
    done | git update-index -z --no-skip-worktree --stdin
    git add --update --sparse
    git ls-files -z --others --exclude-standard >"$work/others"
    sed -z '/\/$/d' "$work/others" | git update-index -z --add --remove --replace --stdin
    files=$(git -c user.name=sbx -c user.email=sbx@localhost commit-tree -m files ${head:+-p "$head"} \
        "$(git write-tree --missing-ok)")
}

# Empties the folder of an unfinished clone. With "keep", it first copies what is there, and prints where to.
job_clear() {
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
}

# Removes a repository and its files, but not those that it ignores. Folders stay: a container may have them mounted.
job_clear_sources() {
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
}

# Makes a repository from the archive on stdin.
job_seed() {
    root=$1 format=$2 branch=$3 staged=$4 files=$5 parent=$6

    wait_for_earlier_seed
    mkdir -p -- "$root"
    cd -- "$root"
    git init -q --template= --object-format="$format" --initial-branch="$branch"
    mkdir -p .git/hooks
    tar -xm -C .git
    cat .git/sbx-settings >>.git/config
    rm .git/sbx-settings
    git -c checkout.workers=0 read-tree --reset -u "$files"
    git read-tree --reset "$staged"
    echo "$staged" >.git/sbx-staged
    # A repository that was only `git add`ed has no entry in .gitmodules, and needs none.
    [[ -z $parent ]] || git -C "$parent" --literal-pathspecs submodule -q init -- "$root" 2>/dev/null || true
}

# Gives a fork a branch of its own, where its parent stood.
job_rename_branch() {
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
}

# Takes objects from the archive on stdin, and makes the files those of one commit. Ignored files stay.
job_check_out() {
    enter "$1"
    before=$2 wanted=$3
    tar -xm -C "$git_dir"
    # With the files that were untracked in the index, git removes those that the commit lacks.
    git read-tree "$before"
    git update-index -q --refresh >/dev/null || true
    git read-tree --reset -u "$wanted"
    git update-ref HEAD "$wanted"
}

# From now on, a commit is on the disk when git returns, so that it survives the machine being killed.
job_make_durable() {
    enter "$1"
    git config core.fsync all
    # Git does not sync the folder in which it renames a ref.
    chattr -R +D "$git_dir/refs" 2>/dev/null || true
    # Working files that were lost would look like edits that take the commit back.
    hook=$git_dir/hooks/reference-transaction
    if [[ ! -e $hook ]]; then
        mkdir -p "${hook%/*}"
        printf '%s\n' '#!/bin/sh' 'cat >/dev/null' '[ "$1" != committed ] || sync -f .' >"$hook"
        chmod +x "$hook"
    fi
    sync -f .
}

# Prints the commits and tags that need not be sent again.
job_tips() {
    enter "$1"
    git for-each-ref --format='%(objectname)'
}

# Takes the host's commits from the archive on stdin, merges one of them, and prints how that went.
job_sync() {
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
    ! is_busy || finish busy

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
}

# Prints what the repository holds, a line each, then "end" and a pack. The host's commits are on stdin.
# The other arguments are the submodules that the host asks about by themselves.
job_export() {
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
        ! is_busy || echo "busy $files"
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
        # These are on no list until the rebase or merge ends.
        {
            cat "$git_dir"/rebase-{merge,apply}/autostash 2>/dev/null || true
            git rev-parse -q --verify MERGE_AUTOSTASH || true
        } | sed -E 's/^(.{7}).*/other & autostash-\1/'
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
}

# Prints an archive of those Git LFS objects named on stdin that are here.
job_large_files() {
    enter "$1"
    cd "$git_dir"
    while read -r path; do
        [[ ! -f $path ]] || echo "$path"
    done | tar -c --dereference --hard-dereference -T -
}
