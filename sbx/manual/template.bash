# bash completion for sbx and sbx-vm. Written by scripts/manuals.

_sbx_table() {
    case $1 in
# TABLE
    esac
}

_sbx() {
    local children flags values arguments words word entry name=sbx source='' pending='' candidates=()
    local line=${COMP_LINE:0:COMP_POINT} program=${1/#\~\//$HOME/}
    # Split here, since COMP_WORDS also breaks at : and =.
    read -ra words <<<"$line"
    [[ $line != *[[:space:]] ]] || words+=('')
    local current=${words[-1]}
    words=("${words[@]:1:${#words[@]}-2}")
    if [[ $current == --*=* ]]; then
        words+=("${current%%=*}")
        current=${current#*=}
    fi
    COMPREPLY=()

    _sbx_table "$name"
    for word in "${words[@]}"; do
        if [[ -n $pending ]]; then
            pending=
        elif [[ $word == -- ]]; then
            compopt -o default
            return
        elif [[ $word == -* ]]; then
            [[ $name != sbx ]] || values=(-n=@sandboxes --name=@sandboxes)
            for entry in "${values[@]}"; do
                [[ ${entry%%=*} != "$word" ]] || pending=$word source=${entry#*=}
            done
        elif [[ " ${children[*]} " == *" $word "* ]]; then
            name+=" $word"
            _sbx_table "$name"
        fi
    done
    if [[ -z $pending && $current == -* ]]; then
        candidates=("${flags[@]}") source=
    elif [[ -z $pending ]]; then
        candidates=("${children[@]}") source=$arguments
    fi

    case $source in
    @sandboxes) source=$("$program" __complete 2>/dev/null) ;;
    @ask) source=$("$program" __complete "${words[@]}" "$current" 2>/dev/null) ;;
    esac
    read -rd '' -a words <<<"$source"
    for word in "${candidates[@]}" "${words[@]}"; do
        if [[ $word == @files ]]; then
            compopt -o default
        elif [[ $word == "$current"* ]]; then
            # Readline replaces only $2, the part after the last : or =.
            COMPREPLY+=("${word:${#current}-${#2}}")
        fi
    done
    [[ ${COMPREPLY[0]-} != *: ]] || compopt -o nospace
}

complete -F _sbx sbx sbx-vm
