# fish completion for sbx and sbx-vm.

function __sbx_complete
    set -l words (commandline -opc)
    set -l current (commandline -ct)
    set -l program (string replace -r '^~/' "$HOME/" -- $words[1])
    set -l flag (string match -r -- '^--[^=]*=' "$current")
    set -e words[1]
    for word in ($program __complete $words "$current" 2>/dev/null)
        if test "$word" = @files
            __fish_complete_path "$current"
        else
            printf '%s\n' "$flag$word"
        end
    end
end

for program in sbx sbx-vm
    complete -c $program -e
    complete -c $program -f -a '(__sbx_complete)'
end
