# bash completion for sbx and sbx-vm. Written by scripts/manuals.

_sbx_table() {
    case $1 in
    sbx)
        children=(create run exec attach ps ls inspect start stop rm resize suspend resume snapshot fork df prune diff pull sync cp port ssh-config policy approve secret mcp log top image profile init trust config hook completion man doctor verify)
        flags=(--version -h --help)
        values=()
        arguments='' ;;
    'sbx create')
        children=()
        flags=(-n --name --workspace --clone --mount --hide --git --allow --preset --secret --mcp -p --publish --cpus --memory --disk --image -e --env --auth --max-lifetime -y --yes -h --help)
        values=(-n=@sandboxes --name=@sandboxes '--workspace=mount clone none' --mount=@files --hide= '--git=rw ro' --allow= --preset=@ask --secret=@ask --mcp=@ask -p= --publish= --cpus= --memory= --disk= --image=@ask -e= --env= '--auth=key login' --max-lifetime=)
        arguments=@ask ;;
    'sbx run')
        children=()
        flags=(-n --name --workspace --clone --mount --hide --git --allow --preset --secret --mcp -p --publish --cpus --memory --disk --image -e --env --auth --max-lifetime -d --detach --timeout --rm -y --yes -h --help)
        values=(-n=@sandboxes --name=@sandboxes '--workspace=mount clone none' --mount=@files --hide= '--git=rw ro' --allow= --preset=@ask --secret=@ask --mcp=@ask -p= --publish= --cpus= --memory= --disk= --image=@ask -e= --env= '--auth=key login' --max-lifetime= --timeout=)
        arguments=@ask ;;
    'sbx exec')
        children=()
        flags=(-n --name -t -T --tty --no-tty -u --user -w --workdir -e --env --timeout -h --help)
        values=(-n=@sandboxes --name=@sandboxes -u= --user= -w=@files --workdir=@files -e= --env= --timeout=)
        arguments='' ;;
    'sbx attach')
        children=()
        flags=(-n --name -h --help)
        values=(-n=@sandboxes --name=@sandboxes)
        arguments='' ;;
    'sbx ps')
        children=()
        flags=(-n --name --json -h --help)
        values=(-n=@sandboxes --name=@sandboxes)
        arguments='' ;;
    'sbx ls')
        children=()
        flags=(--json -h --help)
        values=()
        arguments='' ;;
    'sbx inspect')
        children=()
        flags=(-n --name --json -h --help)
        values=(-n=@sandboxes --name=@sandboxes)
        arguments=@sandboxes ;;
    'sbx start')
        children=()
        flags=(-n --name -h --help)
        values=(-n=@sandboxes --name=@sandboxes)
        arguments=@sandboxes ;;
    'sbx stop')
        children=()
        flags=(-n --name -f --force -h --help)
        values=(-n=@sandboxes --name=@sandboxes)
        arguments=@sandboxes ;;
    'sbx rm')
        children=()
        flags=(-n --name -f --force -y --yes -h --help)
        values=(-n=@sandboxes --name=@sandboxes)
        arguments=@sandboxes ;;
    'sbx resize')
        children=()
        flags=(-n --name --cpus --memory --disk -y --yes -h --help)
        values=(-n=@sandboxes --name=@sandboxes --cpus= --memory= --disk=)
        arguments='' ;;
    'sbx suspend')
        children=()
        flags=(-n --name -h --help)
        values=(-n=@sandboxes --name=@sandboxes)
        arguments='' ;;
    'sbx resume')
        children=()
        flags=(-n --name -h --help)
        values=(-n=@sandboxes --name=@sandboxes)
        arguments=@ask ;;
    'sbx snapshot')
        children=(create ls rm)
        flags=(-h --help)
        values=()
        arguments='' ;;
    'sbx snapshot create')
        children=()
        flags=(-n --name --json -h --help)
        values=(-n=@sandboxes --name=@sandboxes)
        arguments='' ;;
    'sbx snapshot ls')
        children=()
        flags=(-n --name --json -h --help)
        values=(-n=@sandboxes --name=@sandboxes)
        arguments='' ;;
    'sbx snapshot rm')
        children=()
        flags=(-n --name -h --help)
        values=(-n=@sandboxes --name=@sandboxes)
        arguments=@ask ;;
    'sbx fork')
        children=()
        flags=(-n --name --from --inherit-grants -h --help)
        values=(-n=@sandboxes --name=@sandboxes --from=@ask)
        arguments='' ;;
    'sbx df')
        children=()
        flags=(--json -h --help)
        values=()
        arguments='' ;;
    'sbx prune')
        children=()
        flags=(--older-than --dry-run --json -h --help)
        values=(--older-than=)
        arguments='' ;;
    'sbx diff')
        children=()
        flags=(--stat --base -n --name --json -h --help)
        values=(--base= -n=@sandboxes --name=@sandboxes)
        arguments='' ;;
    'sbx pull')
        children=()
        flags=(--apply -n --name -h --help)
        values=(-n=@sandboxes --name=@sandboxes)
        arguments='' ;;
    'sbx sync')
        children=()
        flags=(--merge --no-merge -n --name -h --help)
        values=(-n=@sandboxes --name=@sandboxes)
        arguments='' ;;
    'sbx cp')
        children=()
        flags=(-u --user --max-size -n --name -h --help)
        values=(-u= --user= --max-size= -n=@sandboxes --name=@sandboxes)
        arguments=@files ;;
    'sbx port')
        children=(publish unpublish ls)
        flags=(-h --help)
        values=()
        arguments='' ;;
    'sbx port publish')
        children=()
        flags=(-n --name -h --help)
        values=(-n=@sandboxes --name=@sandboxes)
        arguments='' ;;
    'sbx port unpublish')
        children=()
        flags=(-n --name -h --help)
        values=(-n=@sandboxes --name=@sandboxes)
        arguments=@ask ;;
    'sbx port ls')
        children=()
        flags=(-n --name --json -h --help)
        values=(-n=@sandboxes --name=@sandboxes)
        arguments='' ;;
    'sbx ssh-config')
        children=()
        flags=(-n --name --all --install -h --help)
        values=(-n=@sandboxes --name=@sandboxes)
        arguments='' ;;
    'sbx policy')
        children=(allow deny rm preset ls check log suggest)
        flags=(-h --help)
        values=()
        arguments='' ;;
    'sbx policy allow')
        children=()
        flags=(--method --path --content-type --git-push --git-delete --ask --tunnel --allow-private-ip --max-request --max-response --for --audit-only -g --global -n --name -h --help)
        values=(--method= --path= --content-type= --git-push= --max-request= --max-response= --for= -n=@sandboxes --name=@sandboxes)
        arguments='' ;;
    'sbx policy deny')
        children=()
        flags=(--method --path --content-type --git-push --for --audit-only -g --global -n --name -h --help)
        values=(--method= --path= --content-type= --git-push= --for= -n=@sandboxes --name=@sandboxes)
        arguments='' ;;
    'sbx policy rm')
        children=()
        flags=(-g --global -n --name -h --help)
        values=(-n=@sandboxes --name=@sandboxes)
        arguments=@ask ;;
    'sbx policy preset')
        children=()
        flags=(-g --global -n --name --json -h --help)
        values=(-n=@sandboxes --name=@sandboxes)
        arguments=@ask ;;
    'sbx policy ls')
        children=()
        flags=(-g --global -n --name --json -h --help)
        values=(-n=@sandboxes --name=@sandboxes)
        arguments='' ;;
    'sbx policy check')
        children=()
        flags=(--content-type --size --git-push -n --name --json -h --help)
        values=(--content-type= --size= --git-push= -n=@sandboxes --name=@sandboxes)
        arguments='' ;;
    'sbx policy log')
        children=()
        flags=(-n --name --since --last --tail --host --denied -f --follow --json -h --help)
        values=(-n=@sandboxes --name=@sandboxes --since= --last= --tail= --host=)
        arguments='' ;;
    'sbx policy suggest')
        children=()
        flags=(-n --name --since --denied --json -h --help)
        values=(-n=@sandboxes --name=@sandboxes --since=)
        arguments='' ;;
    'sbx approve')
        children=()
        flags=(--once --always --deny -n --name --json -h --help)
        values=(-n=@sandboxes --name=@sandboxes)
        arguments=@ask ;;
    'sbx secret')
        children=(set ls rm import grant revoke)
        flags=(-h --help)
        values=()
        arguments='' ;;
    'sbx secret set')
        children=()
        flags=(--host --var --header --command --ttl --git-user --own-tokens --no-own-tokens --keep-value -h --help)
        values=(--host= --var= --header= --command= --ttl= --git-user=)
        arguments=@ask ;;
    'sbx secret ls')
        children=()
        flags=(--json -h --help)
        values=()
        arguments='' ;;
    'sbx secret rm')
        children=()
        flags=(-h --help)
        values=()
        arguments=@ask ;;
    'sbx secret import')
        children=()
        flags=(-y --yes -h --help)
        values=()
        arguments=@ask ;;
    'sbx secret grant')
        children=()
        flags=(-n --name -h --help)
        values=(-n=@sandboxes --name=@sandboxes)
        arguments=@ask ;;
    'sbx secret revoke')
        children=()
        flags=(-n --name -h --help)
        values=(-n=@sandboxes --name=@sandboxes)
        arguments=@ask ;;
    'sbx mcp')
        children=(add rm ls import grant revoke tools declassify log)
        flags=(-h --help)
        values=()
        arguments='' ;;
    'sbx mcp add')
        children=()
        flags=(--url -e --env --secret --header --sse --jail --no-jail --network --no-network --replace -h --help)
        values=(--url= -e= --env= --secret=@ask --header= --jail=@files)
        arguments='' ;;
    'sbx mcp rm')
        children=()
        flags=(-h --help)
        values=()
        arguments=@ask ;;
    'sbx mcp ls')
        children=()
        flags=(--json -h --help)
        values=()
        arguments='' ;;
    'sbx mcp import')
        children=()
        flags=(--only --dry-run --replace -y --yes --json -h --help)
        values=(--only=)
        arguments='' ;;
    'sbx mcp grant')
        children=()
        flags=(--tool --ask-tool --resource --prompt --arg --arg-glob --arg-under --sensitive --no-sensitive --sampling --no-sampling --elicitation --no-elicitation -n --name -y --yes -h --help)
        values=(--tool= --ask-tool= --resource= --prompt= --arg= --arg-glob= --arg-under=@files -n=@sandboxes --name=@sandboxes)
        arguments=@ask ;;
    'sbx mcp revoke')
        children=()
        flags=(--tool -n --name -h --help)
        values=(--tool= -n=@sandboxes --name=@sandboxes)
        arguments=@ask ;;
    'sbx mcp tools')
        children=()
        flags=(-n --name --json -h --help)
        values=(-n=@sandboxes --name=@sandboxes)
        arguments=@ask ;;
    'sbx mcp declassify')
        children=()
        flags=(-n --name -h --help)
        values=(-n=@sandboxes --name=@sandboxes)
        arguments='' ;;
    'sbx mcp log')
        children=()
        flags=(--denied --since --last --events -f --follow -n --name --json -h --help)
        values=(--since= --last= -n=@sandboxes --name=@sandboxes)
        arguments=@ask ;;
    'sbx log')
        children=()
        flags=(-n --name --kind --since --last --tail --host --denied --secret --unfinished --verify --list -f --follow --json -h --help)
        values=(-n=@sandboxes --name=@sandboxes --kind= --since= --last= --tail= --host= --secret=)
        arguments='' ;;
    'sbx top')
        children=()
        flags=(--interval --once --json -h --help)
        values=(--interval=)
        arguments='' ;;
    'sbx image')
        children=(build ls rm export import pull)
        flags=(-h --help)
        values=()
        arguments='' ;;
    'sbx image build')
        children=()
        flags=(--from --package --run --allow -y --yes -h --help)
        values=(--from=@ask --package= --run= --allow=)
        arguments=@ask ;;
    'sbx image ls')
        children=()
        flags=(--json -h --help)
        values=()
        arguments='' ;;
    'sbx image rm')
        children=()
        flags=(-h --help)
        values=()
        arguments=@ask ;;
    'sbx image export')
        children=()
        flags=(--force -h --help)
        values=()
        arguments=@ask ;;
    'sbx image import')
        children=()
        flags=(--digest --force -h --help)
        values=(--digest=)
        arguments=@ask ;;
    'sbx image pull')
        children=()
        flags=(--digest --force -h --help)
        values=(--digest=)
        arguments='' ;;
    'sbx profile')
        children=(ls show update)
        flags=(-h --help)
        values=()
        arguments='' ;;
    'sbx profile ls')
        children=()
        flags=(--json -h --help)
        values=()
        arguments='' ;;
    'sbx profile show')
        children=()
        flags=(--json -h --help)
        values=()
        arguments=@ask ;;
    'sbx profile update')
        children=()
        flags=(--to --reset -h --help)
        values=(--to=)
        arguments=@ask ;;
    'sbx init')
        children=()
        flags=(--force -h --help)
        values=()
        arguments=@ask ;;
    'sbx trust')
        children=()
        flags=(-y --yes --revoke -h --help)
        values=()
        arguments='' ;;
    'sbx config')
        children=(ls get set unset path edit)
        flags=(-h --help)
        values=()
        arguments='' ;;
    'sbx config ls')
        children=()
        flags=(--json -h --help)
        values=()
        arguments='' ;;
    'sbx config get')
        children=()
        flags=(--json -h --help)
        values=()
        arguments=@ask ;;
    'sbx config set')
        children=()
        flags=(-h --help)
        values=()
        arguments=@ask ;;
    'sbx config unset')
        children=()
        flags=(-h --help)
        values=()
        arguments=@ask ;;
    'sbx config path')
        children=()
        flags=(-h --help)
        values=()
        arguments='' ;;
    'sbx config edit')
        children=()
        flags=(-h --help)
        values=()
        arguments='' ;;
    'sbx hook')
        children=(ls add)
        flags=(-h --help)
        values=()
        arguments='' ;;
    'sbx hook ls')
        children=()
        flags=(--json -h --help)
        values=()
        arguments='' ;;
    'sbx hook add')
        children=()
        flags=(-h --help)
        values=()
        arguments='before-start after-stop on-denial on-approval-request' ;;
    'sbx completion')
        children=()
        flags=(--install -h --help)
        values=()
        arguments='bash zsh fish' ;;
    'sbx man')
        children=()
        flags=(--install -h --help)
        values=()
        arguments=@ask ;;
    'sbx doctor')
        children=()
        flags=(--quick --json -h --help)
        values=()
        arguments='' ;;
    'sbx verify')
        children=()
        flags=(--json -h --help)
        values=()
        arguments='' ;;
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
