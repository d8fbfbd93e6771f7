# fish completion for sbx and sbx-vm. Written by scripts/manuals.

function __sbx_table --no-scope-shadowing
    switch $argv[1]
# TABLE
    end
end

function __sbx_complete
    set -l words (commandline -opc)
    set -l program (string replace -r '^~/' "$HOME/" -- $words[1])
    set -e words[1]
    set -l current (commandline -ct)
    set -l name sbx
    set -l children; set -l flags; set -l values; set -l arguments
    set -l source; set -l pending; set -l prefix ''
    if string match -q -- '--*=*' "$current"
        set -l parts (string split -m 1 = -- $current)
        set -a words $parts[1]
        set prefix "$parts[1]="
        set current $parts[2]
    end

    __sbx_table $name
    for word in $words
        if test -n "$pending"
            set pending
        else if test "$word" = --
            __fish_complete_path "$current"
            return
        else if string match -q -- '-*' $word
            test $name = sbx; and set values -n=@sandboxes --name=@sandboxes
            for entry in $values
                set -l parts (string split -m 1 = -- $entry)
                test "$parts[1]" = "$word"; and set pending $word; and set source $parts[2]
            end
        else if set -q children[1]; and contains -- $word (string replace -r '::.*' '' -- $children)
            set name "$name $word"
            __sbx_table $name
        end
    end
    if test -z "$pending"; and string match -q -- '-*' "$current"
        string replace :: \t -- $flags
        return
    else if test -z "$pending"
        set -q children[1]; and string replace :: \t -- $children
        set source $arguments
    end

    switch "$source"
        case @sandboxes
            set source ($program __complete 2>/dev/null)
        case @ask
            set source ($program __complete $words "$current" 2>/dev/null)
    end
    for word in (string split -n ' ' -- "$source")
        if test "$word" = @files
            printf '%s\n' $prefix(__fish_complete_path "$current")
        else
            printf '%s\n' $prefix$word
        end
    end
end

for program in sbx sbx-vm
    complete -c $program -e
    complete -c $program -f -a '(__sbx_complete)'
end
