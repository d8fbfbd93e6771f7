#compdef sbx sbx-vm
# zsh completion for sbx and sbx-vm. Written by scripts/manuals.

_sbx_table() {
    case $1 in
# TABLE
    esac
}

_sbx() {
    local -a children flags values candidates before=("${(@Q)words[2,CURRENT-1]}")
    local arguments word entry source pending name=sbx program=${words[1]/#\~\//$HOME/} result=1
    if [[ $PREFIX == --*=* ]]; then
        before+=("${PREFIX%%=*}")
        compset -P 1 '*='
    fi

    _sbx_table $name
    for word in "${before[@]}"; do
        if [[ -n $pending ]]; then
            pending=
        elif [[ $word == -- ]]; then
            _files
            return
        elif [[ $word == -* ]]; then
            [[ $name != sbx ]] || values=(-n=@sandboxes --name=@sandboxes)
            for entry in "${values[@]}"; do
                [[ ${entry%%=*} != "$word" ]] || pending=$word source=${entry#*=}
            done
        elif [[ " ${(j: :)${(@)children%%:*}} " == *" $word "* ]]; then
            name+=" $word"
            _sbx_table $name
        fi
    done
    if [[ -z $pending && $PREFIX == -* ]]; then
        _describe -t options option flags
        return
    elif [[ -z $pending ]]; then
        (($#children)) && _describe -t commands command children && result=0
        source=$arguments
    fi

    case $source in
    @sandboxes) source=$("$program" __complete 2>/dev/null) ;;
    @ask) source=$("$program" __complete "${before[@]}" "$PREFIX" 2>/dev/null) ;;
    esac
    candidates=(${=source})
    ((${candidates[(Ie)@files]})) && _files && result=0
    candidates=(${candidates:#@files})
    compadd -- ${candidates:#*:} && result=0
    compadd -S '' -- ${(M)candidates:#*:} && result=0
    return result
}

if [[ $zsh_eval_context[-1] == loadautofunc ]]; then
    _sbx "$@"
else
    compdef _sbx sbx sbx-vm
fi
