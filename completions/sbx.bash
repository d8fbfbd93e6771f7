# bash completion for sbx and sbx-vm.

_sbx() {
    local line=${COMP_LINE:0:COMP_POINT} words word
    # Split here, since COMP_WORDS also breaks at : and =.
    read -ra words <<<"$line"
    [[ $line != *[[:space:]] ]] || words+=('')
    local current=${words[-1]}
    [[ $current != --*=* ]] || current=${current#*=}
    COMPREPLY=()
    while read -r word; do
        if [[ $word == @files ]]; then
            compopt -o default
        elif [[ $word == "$current"* ]]; then
            # Readline replaces only $2, the part after the last : or =.
            COMPREPLY+=("${word:${#current}-${#2}}")
        fi
    done < <("${1/#\~\//$HOME/}" __complete "${words[@]:1}" 2>/dev/null)
}

complete -F _sbx sbx sbx-vm
