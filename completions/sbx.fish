# fish completion for sbx and sbx-vm. Written by scripts/manuals.

function __sbx_table --no-scope-shadowing
    switch $argv[1]
        case 'sbx'
            set children 'port::Reach servers in the sandbox from the host' 'ssh-config::Print an entry for ~/.ssh/config, by which ssh and editors reach the sandbox as NAME.sbx' 'image::Build and share the images that sandboxes start from' 'profile::List, show and update agents' 'init::Look at the project and write a short sbx.toml for it' 'trust::Review what sbx.toml grants, and put it into effect' 'config::Read and change your settings' 'completion::Print or install tab completion for bash, zsh or fish' 'man::Read the manual, or install it for `man`'
            set flags '--version::Show the version' '-h::Show help' '--help::Show help'
            set values
            set arguments ''
        case 'sbx port'
            set children 'publish::Publish TCP ports, on the host\'s loopback unless an address is given' 'unpublish::Stop publishing ports, and end their connections' 'ls::List the published ports'
            set flags '-h::Show help' '--help::Show help'
            set values
            set arguments ''
        case 'sbx port publish'
            set children
            set flags '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '-h::Show help' '--help::Show help'
            set values '-n=@sandboxes' '--name=@sandboxes'
            set arguments ''
        case 'sbx port unpublish'
            set children
            set flags '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '-h::Show help' '--help::Show help'
            set values '-n=@sandboxes' '--name=@sandboxes'
            set arguments '@ask'
        case 'sbx port ls'
            set children
            set flags '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '--json::Print JSON' '-h::Show help' '--help::Show help'
            set values '-n=@sandboxes' '--name=@sandboxes'
            set arguments ''
        case 'sbx ssh-config'
            set children
            set flags '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '--all::Every sandbox, not just this one' '--install::Include every sandbox\'s entry in ~/.ssh/config' '-h::Show help' '--help::Show help'
            set values '-n=@sandboxes' '--name=@sandboxes'
            set arguments ''
        case 'sbx image'
            set children 'build::Add packages and commands to another image' 'ls::List the images' 'rm::Remove images' 'export::Write an image to one file, and print its digest' 'import::Add an image from a file, checking every part against its digest, and print the digest of the whole'
            set flags '-h::Show help' '--help::Show help'
            set values
            set arguments ''
        case 'sbx image build'
            set children
            set flags '--from::The image to add to' '--package::A Debian package to install' '--run::A shell command to run as root' '--allow::Let the build reach this too' '-y::Answer yes instead of asking' '--yes::Answer yes instead of asking' '-h::Show help' '--help::Show help'
            set values '--from=@ask' '--package=' '--run=' '--allow='
            set arguments '@ask'
        case 'sbx image ls'
            set children
            set flags '--json::Print JSON' '-h::Show help' '--help::Show help'
            set values
            set arguments ''
        case 'sbx image rm'
            set children
            set flags '-h::Show help' '--help::Show help'
            set values
            set arguments '@ask'
        case 'sbx image export'
            set children
            set flags '--force::Replace a file that is there' '-h::Show help' '--help::Show help'
            set values
            set arguments '@ask'
        case 'sbx image import'
            set children
            set flags '--digest::Refuse any image but this one' '--force::Replace an image of that name' '-h::Show help' '--help::Show help'
            set values '--digest='
            set arguments '@ask'
        case 'sbx profile'
            set children 'ls::List the agents, with their versions and the secrets that they can use' 'show::Print a profile\'s TOML' 'update::Install the newest version of agents, and pin it'
            set flags '-h::Show help' '--help::Show help'
            set values
            set arguments ''
        case 'sbx profile ls'
            set children
            set flags '--json::Print JSON' '-h::Show help' '--help::Show help'
            set values
            set arguments ''
        case 'sbx profile show'
            set children
            set flags '--json::Print JSON' '-h::Show help' '--help::Show help'
            set values
            set arguments '@ask'
        case 'sbx profile update'
            set children
            set flags '--to::This version, not the newest' '--reset::Go back to the version in the profile' '-h::Show help' '--help::Show help'
            set values '--to='
            set arguments '@ask'
        case 'sbx init'
            set children
            set flags '--force::Replace an sbx.toml that is there' '-h::Show help' '--help::Show help'
            set values
            set arguments '@ask'
        case 'sbx trust'
            set children
            set flags '-y::Answer yes instead of asking' '--yes::Answer yes instead of asking' '--revoke::Stop obeying the file, and take back its grants' '-h::Show help' '--help::Show help'
            set values
            set arguments ''
        case 'sbx config'
            set children 'ls::List every setting with the value in force' 'get::Print one setting' 'set::Change one setting' 'unset::Put one setting back to its default' 'path::Print where config.toml is' 'edit::Open config.toml in your editor, and check it afterwards'
            set flags '-h::Show help' '--help::Show help'
            set values
            set arguments ''
        case 'sbx config ls'
            set children
            set flags '--json::Print JSON' '-h::Show help' '--help::Show help'
            set values
            set arguments ''
        case 'sbx config get'
            set children
            set flags '--json::Print JSON' '-h::Show help' '--help::Show help'
            set values
            set arguments '@ask'
        case 'sbx config set'
            set children
            set flags '-h::Show help' '--help::Show help'
            set values
            set arguments '@ask'
        case 'sbx config unset'
            set children
            set flags '-h::Show help' '--help::Show help'
            set values
            set arguments '@ask'
        case 'sbx config path'
            set children
            set flags '-h::Show help' '--help::Show help'
            set values
            set arguments ''
        case 'sbx config edit'
            set children
            set flags '-h::Show help' '--help::Show help'
            set values
            set arguments ''
        case 'sbx completion'
            set children
            set flags '--install::Put it where it is found without further set-up' '-h::Show help' '--help::Show help'
            set values
            set arguments 'bash zsh fish'
        case 'sbx man'
            set children
            set flags '--install::Put it where it is found without further set-up' '-h::Show help' '--help::Show help'
            set values
            set arguments '@ask'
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
