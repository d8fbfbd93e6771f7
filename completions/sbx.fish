# fish completion for sbx and sbx-vm. Written by scripts/manuals.

function __sbx_table --no-scope-shadowing
    switch $argv[1]
        case 'sbx'
            set children 'create::Make the sandbox if need be, and leave it running with nothing attached' 'run::Run an agent, or the command after `--`, in this project\'s sandbox, which is made if need be' 'exec::Run a command in the sandbox, waking it if need be' 'attach::Return to a running program, or see how one ended' 'ps::List the programs that were started with `run` or `exec`' 'ls::List all sandboxes' 'inspect::Show all about a sandbox: its state and size, and what it can see, reach and use' 'start::Start stopped or suspended sandboxes' 'stop::Shut sandboxes down' 'rm::Remove sandboxes, with their disks, snapshots, rules and grants' 'resize::Change a sandbox\'s size' 'suspend::Save the running sandbox and free its memory' 'resume::Continue a suspended sandbox, or go back to a snapshot' 'snapshot::Save memory and disk, and keep running' 'fork::Make running copies of a sandbox' 'df::Show the disk space that sbx really uses' 'prune::Free what nothing needs: old images, templates and agents' 'diff::Show the sandbox\'s commits and uncommitted work, and flag what will run on the host' 'pull::Bring a clone\'s commits and uncommitted work to the host\'s branch sbx/NAME' 'sync::Send the host\'s new commits into a clone, where its branches are called host/BRANCH' 'cp::Copy a file or a folder into or out of a sandbox' 'port::Reach servers in the sandbox from the host' 'ssh-config::Print an entry for ~/.ssh/config, by which ssh and editors reach the sandbox as NAME.sbx' 'policy::Say what a sandbox may reach' 'approve::List held requests and recent denials, of all running sandboxes unless one is named, or answer one' 'secret::Keep keys on the host' 'mcp::Let a sandbox use MCP servers that run on the host' 'log::Show the audit trail, which outlives its sandbox' 'top::Watch sandboxes, their traffic, denials and waiting approvals, and answer those' 'image::Build and share the images that sandboxes start from' 'profile::List, show and update agents' 'init::Look at the project and write a short sbx.toml for it' 'trust::Review what sbx.toml grants, and put it into effect' 'config::Read and change your settings' 'hook::Run your own programs on the host when something happens to a sandbox' 'completion::Print or install tab completion for bash, zsh or fish' 'man::Read the manual, or install it for `man`' 'doctor::Check this host, start a throwaway sandbox on it, and say what to type if something fails' 'verify::Try to cross the boundary, as root in a throwaway sandbox, and judge by what the host sees'
            set flags '--version::Show the version' '-h::Show help' '--help::Show help'
            set values
            set arguments ''
        case 'sbx create'
            set children
            set flags '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '--workspace::How the project gets in. The default is mount' '--clone::Short for --workspace clone' '--mount::Share another folder' '--hide::Keep matching files from the guest' '--git::With ro, the guest cannot write to .git' '--allow::Let the sandbox reach a host' '--preset::locked, packages (the default) or open' '--secret::Grant a secret' '--mcp::Grant an MCP server' '-p::Publish a port of the guest' '--publish::Publish a port of the guest' '--cpus::The number of CPUs' '--memory::The memory, like 4G' '--disk::The disk, like 40G' '--image::The image to start from' '-e::Set a variable. K alone takes the host\'s value' '--env::Set a variable. K alone takes the host\'s value' '--auth::With login, the agent signs in by itself and gets no key' '--max-lifetime::Stop the sandbox this long after each start' '-y::Answer yes instead of asking' '--yes::Answer yes instead of asking' '-h::Show help' '--help::Show help'
            set values '-n=@sandboxes' '--name=@sandboxes' '--workspace=mount clone none' '--mount=@files' '--hide=' '--git=rw ro' '--allow=' '--preset=@ask' '--secret=@ask' '--mcp=@ask' '-p=' '--publish=' '--cpus=' '--memory=' '--disk=' '--image=@ask' '-e=' '--env=' '--auth=key login' '--max-lifetime='
            set arguments '@ask'
        case 'sbx run'
            set children
            set flags '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '--workspace::How the project gets in. The default is mount' '--clone::Short for --workspace clone' '--mount::Share another folder' '--hide::Keep matching files from the guest' '--git::With ro, the guest cannot write to .git' '--allow::Let the sandbox reach a host' '--preset::locked, packages (the default) or open' '--secret::Grant a secret' '--mcp::Grant an MCP server' '-p::Publish a port of the guest' '--publish::Publish a port of the guest' '--cpus::The number of CPUs' '--memory::The memory, like 4G' '--disk::The disk, like 40G' '--image::The image to start from' '-e::Set a variable. K alone takes the host\'s value' '--env::Set a variable. K alone takes the host\'s value' '--auth::With login, the agent signs in by itself and gets no key' '--max-lifetime::Stop the sandbox this long after each start' '-d::Leave it running, and print its id' '--detach::Leave it running, and print its id' '--timeout::End the command after this long, with status 124' '--rm::Use a throwaway sandbox, not the project\'s own' '-y::Answer yes instead of asking' '--yes::Answer yes instead of asking' '-h::Show help' '--help::Show help'
            set values '-n=@sandboxes' '--name=@sandboxes' '--workspace=mount clone none' '--mount=@files' '--hide=' '--git=rw ro' '--allow=' '--preset=@ask' '--secret=@ask' '--mcp=@ask' '-p=' '--publish=' '--cpus=' '--memory=' '--disk=' '--image=@ask' '-e=' '--env=' '--auth=key login' '--max-lifetime=' '--timeout='
            set arguments '@ask'
        case 'sbx exec'
            set children
            set flags '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '-t::Use a terminal. The default: if all three streams are one' '-T::Use a terminal. The default: if all three streams are one' '--tty::Use a terminal. The default: if all three streams are one' '--no-tty::Use a terminal. The default: if all three streams are one' '-u::Run as this user' '--user::Run as this user' '-w::Start here' '--workdir::Start here' '-e::Set a variable. K alone takes the host\'s value' '--env::Set a variable. K alone takes the host\'s value' '--timeout::End the command after this long, with status 124' '-h::Show help' '--help::Show help'
            set values '-n=@sandboxes' '--name=@sandboxes' '-u=' '--user=' '-w=@files' '--workdir=@files' '-e=' '--env=' '--timeout='
            set arguments ''
        case 'sbx attach'
            set children
            set flags '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '-h::Show help' '--help::Show help'
            set values '-n=@sandboxes' '--name=@sandboxes'
            set arguments ''
        case 'sbx ps'
            set children
            set flags '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '--json::Print JSON' '-h::Show help' '--help::Show help'
            set values '-n=@sandboxes' '--name=@sandboxes'
            set arguments ''
        case 'sbx ls'
            set children
            set flags '--json::Print JSON' '-h::Show help' '--help::Show help'
            set values
            set arguments ''
        case 'sbx inspect'
            set children
            set flags '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '--json::Print JSON' '-h::Show help' '--help::Show help'
            set values '-n=@sandboxes' '--name=@sandboxes'
            set arguments '@sandboxes'
        case 'sbx start'
            set children
            set flags '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '-h::Show help' '--help::Show help'
            set values '-n=@sandboxes' '--name=@sandboxes'
            set arguments '@sandboxes'
        case 'sbx stop'
            set children
            set flags '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '-f::Cut the power, without asking the guest' '--force::Cut the power, without asking the guest' '-h::Show help' '--help::Show help'
            set values '-n=@sandboxes' '--name=@sandboxes'
            set arguments '@sandboxes'
        case 'sbx rm'
            set children
            set flags '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '-f::Do not ask, even if work would be lost' '--force::Do not ask, even if work would be lost' '-y::Answer yes instead of asking' '--yes::Answer yes instead of asking' '-h::Show help' '--help::Show help'
            set values '-n=@sandboxes' '--name=@sandboxes'
            set arguments '@sandboxes'
        case 'sbx resize'
            set children
            set flags '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '--cpus::The number of CPUs' '--memory::The memory, like 4G' '--disk::The disk, like 40G' '-y::Answer yes instead of asking' '--yes::Answer yes instead of asking' '-h::Show help' '--help::Show help'
            set values '-n=@sandboxes' '--name=@sandboxes' '--cpus=' '--memory=' '--disk='
            set arguments ''
        case 'sbx suspend'
            set children
            set flags '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '-h::Show help' '--help::Show help'
            set values '-n=@sandboxes' '--name=@sandboxes'
            set arguments ''
        case 'sbx resume'
            set children
            set flags '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '-h::Show help' '--help::Show help'
            set values '-n=@sandboxes' '--name=@sandboxes'
            set arguments '@ask'
        case 'sbx snapshot'
            set children 'create::Save memory and disk, and keep running' 'ls::Draw the tree of snapshots' 'rm::Remove snapshots'
            set flags '-h::Show help' '--help::Show help'
            set values
            set arguments ''
        case 'sbx snapshot create'
            set children
            set flags '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '--json::Print JSON' '-h::Show help' '--help::Show help'
            set values '-n=@sandboxes' '--name=@sandboxes'
            set arguments ''
        case 'sbx snapshot ls'
            set children
            set flags '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '--json::Print JSON' '-h::Show help' '--help::Show help'
            set values '-n=@sandboxes' '--name=@sandboxes'
            set arguments ''
        case 'sbx snapshot rm'
            set children
            set flags '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '-h::Show help' '--help::Show help'
            set values '-n=@sandboxes' '--name=@sandboxes'
            set arguments '@ask'
        case 'sbx fork'
            set children
            set flags '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '--from::Copy a snapshot, not the present state' '--inherit-grants::Pass on all rules, secrets and MCP grants' '-h::Show help' '--help::Show help'
            set values '-n=@sandboxes' '--name=@sandboxes' '--from=@ask'
            set arguments ''
        case 'sbx df'
            set children
            set flags '--json::Print JSON' '-h::Show help' '--help::Show help'
            set values
            set arguments ''
        case 'sbx prune'
            set children
            set flags '--older-than::Keep what was made or used more lately' '--dry-run::Only list it' '--json::Print JSON' '-h::Show help' '--help::Show help'
            set values '--older-than='
            set arguments ''
        case 'sbx diff'
            set children
            set flags '--stat::List the changed files instead of the patch' '--base::Compare with this commit of the host\'s instead' '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '--json::Print JSON' '-h::Show help' '--help::Show help'
            set values '--base=' '-n=@sandboxes' '--name=@sandboxes'
            set arguments ''
        case 'sbx pull'
            set children
            set flags '--apply::Also merge the changes into your files' '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '-h::Show help' '--help::Show help'
            set values '-n=@sandboxes' '--name=@sandboxes'
            set arguments ''
        case 'sbx sync'
            set children
            set flags '--merge::Merge your HEAD into the sandbox\'s branch' '--no-merge::Merge your HEAD into the sandbox\'s branch' '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '-h::Show help' '--help::Show help'
            set values '-n=@sandboxes' '--name=@sandboxes'
            set arguments ''
        case 'sbx cp'
            set children
            set flags '-u::Who reads or writes in the sandbox' '--user::Who reads or writes in the sandbox' '--max-size::The most to accept from the sandbox; 10G unless set' '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '-h::Show help' '--help::Show help'
            set values '-u=' '--user=' '--max-size=' '-n=@sandboxes' '--name=@sandboxes'
            set arguments '@files'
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
        case 'sbx policy'
            set children 'allow::Allow hosts, or only some requests to them' 'deny::Deny hosts or requests, whatever else allows them' 'rm::Remove rules' 'preset::Choose the presets that a sandbox\'s rules start from' 'ls::Show the rules in force, each with its source' 'check::Say what would happen to a request' 'log::Show what was allowed and denied, and why' 'suggest::Print the narrowest rules that cover the log: what no rule allowed, and what only a broad one did'
            set flags '-h::Show help' '--help::Show help'
            set values
            set arguments ''
        case 'sbx policy allow'
            set children
            set flags '--method::Only these methods' '--path::Only these paths: * is within a segment, ** is any depth' '--content-type::Only bodies of these types' '--git-push::Pushes to these branches or refs of the repository' '--git-delete::Those refs may be deleted too' '--ask::Hold each request for `sbx approve`' '--tunnel::Do not inspect TLS, for clients that pin' '--allow-private-ip::The name may resolve to a private address' '--max-request::The largest request body' '--max-response::The largest response body' '--for::End the rule after 30m, 1h' '--audit-only::Log what breaks the rule, and let it through' '-g::For every sandbox, not just this one' '--global::For every sandbox, not just this one' '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '-h::Show help' '--help::Show help'
            set values '--method=' '--path=' '--content-type=' '--git-push=' '--max-request=' '--max-response=' '--for=' '-n=@sandboxes' '--name=@sandboxes'
            set arguments ''
        case 'sbx policy deny'
            set children
            set flags '--method::Only these methods' '--path::Only these paths: * is within a segment, ** is any depth' '--content-type::Only bodies of these types' '--git-push::Pushes to these branches or refs of the repository' '--for::End the rule after 30m, 1h' '--audit-only::Log what breaks the rule, and let it through' '-g::For every sandbox, not just this one' '--global::For every sandbox, not just this one' '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '-h::Show help' '--help::Show help'
            set values '--method=' '--path=' '--content-type=' '--git-push=' '--for=' '-n=@sandboxes' '--name=@sandboxes'
            set arguments ''
        case 'sbx policy rm'
            set children
            set flags '-g::For every sandbox, not just this one' '--global::For every sandbox, not just this one' '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '-h::Show help' '--help::Show help'
            set values '-n=@sandboxes' '--name=@sandboxes'
            set arguments '@ask'
        case 'sbx policy preset'
            set children
            set flags '-g::For every sandbox, not just this one' '--global::For every sandbox, not just this one' '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '--json::Print JSON' '-h::Show help' '--help::Show help'
            set values '-n=@sandboxes' '--name=@sandboxes'
            set arguments '@ask'
        case 'sbx policy ls'
            set children
            set flags '-g::For every sandbox, not just this one' '--global::For every sandbox, not just this one' '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '--json::Print JSON' '-h::Show help' '--help::Show help'
            set values '-n=@sandboxes' '--name=@sandboxes'
            set arguments ''
        case 'sbx policy check'
            set children
            set flags '--content-type::The type of the request\'s body' '--size::The size of its body' '--git-push::Check a push to this repository; :REF deletes' '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '--json::Print JSON' '-h::Show help' '--help::Show help'
            set values '--content-type=' '--size=' '--git-push=' '-n=@sandboxes' '--name=@sandboxes'
            set arguments ''
        case 'sbx policy log'
            set children
            set flags '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '--since::Only what is newer than this: 30m, 2d, or \'2026-03-01 14:00\'' '--last::Only the last N' '--tail::Only the last N' '--host::Only this host and the names below it' '--denied::Only what was refused' '-f::Keep printing new records' '--follow::Keep printing new records' '--json::Print JSON' '-h::Show help' '--help::Show help'
            set values '-n=@sandboxes' '--name=@sandboxes' '--since=' '--last=' '--tail=' '--host='
            set arguments ''
        case 'sbx policy suggest'
            set children
            set flags '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '--since::Only what is newer than this: 30m, 2d, or \'2026-03-01 14:00\'' '--denied::Only what was refused' '--json::Print JSON' '-h::Show help' '--help::Show help'
            set values '-n=@sandboxes' '--name=@sandboxes' '--since='
            set arguments ''
        case 'sbx approve'
            set children
            set flags '--once::Let this one request through. The default' '--always::Add the rule that allows it, or stop the rule that held it from asking' '--deny::Refuse a held request, or dismiss a denial' '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '--json::Print JSON' '-h::Show help' '--help::Show help'
            set values '-n=@sandboxes' '--name=@sandboxes'
            set arguments '@ask'
        case 'sbx secret'
            set children 'set::Store a secret, or replace its value' 'ls::List the secrets and the sandboxes that may use them' 'rm::Delete secrets, and revoke them in every sandbox' 'import::Offer to store each key of a known service that the environment holds' 'grant::Let a sandbox use secrets' 'revoke::Take secrets away from a sandbox'
            set flags '-h::Show help' '--help::Show help'
            set values
            set arguments ''
        case 'sbx secret set'
            set children
            set flags '--host::Where it may be sent, over TLS. Repeatable' '--var::The variable that holds its placeholder in the guest' '--header::The header that carries it, if not Authorization' '--command::Run this on the host for the value, when needed' '--ttl::How long the command\'s value is kept. Default: 5m' '--git-user::Have git log in with it, under this user name' '--own-tokens::Whether the guest may also use credentials of its own at these hosts. Default: no' '--no-own-tokens::Whether the guest may also use credentials of its own at these hosts. Default: no' '--keep-value::Change only what the other flags name' '-h::Show help' '--help::Show help'
            set values '--host=' '--var=' '--header=' '--command=' '--ttl=' '--git-user='
            set arguments '@ask'
        case 'sbx secret ls'
            set children
            set flags '--json::Print JSON' '-h::Show help' '--help::Show help'
            set values
            set arguments ''
        case 'sbx secret rm'
            set children
            set flags '-h::Show help' '--help::Show help'
            set values
            set arguments '@ask'
        case 'sbx secret import'
            set children
            set flags '-y::Answer yes instead of asking' '--yes::Answer yes instead of asking' '-h::Show help' '--help::Show help'
            set values
            set arguments '@ask'
        case 'sbx secret grant'
            set children
            set flags '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '-h::Show help' '--help::Show help'
            set values '-n=@sandboxes' '--name=@sandboxes'
            set arguments '@ask'
        case 'sbx secret revoke'
            set children
            set flags '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '-h::Show help' '--help::Show help'
            set values '-n=@sandboxes' '--name=@sandboxes'
            set arguments '@ask'
        case 'sbx mcp'
            set children 'add::Add a server' 'rm::Remove servers, and end their grants in every sandbox' 'ls::List the servers, and the sandboxes that they are granted to' 'import::Add the servers that other tools are set up with' 'grant::Let a sandbox use a server: the tools, resources and prompts named, or else all that it has now' 'revoke::End a grant' 'tools::Start a server for a moment, and list its tools with what the sandbox may do with each' 'declassify::Lift the mark of a sandbox that has read sensitive data' 'log::Show a sandbox\'s MCP calls, allowed and refused'
            set flags '-h::Show help' '--help::Show help'
            set values
            set arguments ''
        case 'sbx mcp add'
            set children
            set flags '--url::A remote server, instead of a command' '-e::A variable' '--env::A variable' '--secret::A stored secret, as its variable or VAR. With --url: as a bearer token, or as HEADER=NAME' '--header::A header, with --url' '--sse::The URL speaks the older HTTP+SSE transport' '--jail::Run it in a jail that holds only these folders' '--no-jail::No jail, even if it works in a folder that a sandbox can write' '--network::Whether its jail has the network. Default: yes, unless a sandbox can write to it' '--no-network::Whether its jail has the network. Default: yes, unless a sandbox can write to it' '--replace::Replace a server of that name, and end its grants' '-h::Show help' '--help::Show help'
            set values '--url=' '-e=' '--env=' '--secret=@ask' '--header=' '--jail=@files'
            set arguments ''
        case 'sbx mcp rm'
            set children
            set flags '-h::Show help' '--help::Show help'
            set values
            set arguments '@ask'
        case 'sbx mcp ls'
            set children
            set flags '--json::Print JSON' '-h::Show help' '--help::Show help'
            set values
            set arguments ''
        case 'sbx mcp import'
            set children
            set flags '--only::Only this server' '--dry-run::Only show what was found' '--replace::Replace a server of that name, and end its grants' '-y::Answer yes instead of asking' '--yes::Answer yes instead of asking' '--json::Print JSON' '-h::Show help' '--help::Show help'
            set values '--only='
            set arguments ''
        case 'sbx mcp grant'
            set children
            set flags '--tool::Tools that it may call' '--ask-tool::Tools whose every call needs approval' '--resource::Resources that it may read, by URI' '--prompt::Prompts that it may get' '--arg::The argument must be this' '--arg-glob::It must match this' '--arg-under::It must be a path under this' '--sensitive::Once it has read from this server, what it sends out needs approval' '--no-sensitive::Once it has read from this server, what it sends out needs approval' '--sampling::The server may put prompts to the agent\'s model' '--no-sampling::The server may put prompts to the agent\'s model' '--elicitation::The server may ask questions through the agent' '--no-elicitation::The server may ask questions through the agent' '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '-y::Answer yes instead of asking' '--yes::Answer yes instead of asking' '-h::Show help' '--help::Show help'
            set values '--tool=' '--ask-tool=' '--resource=' '--prompt=' '--arg=' '--arg-glob=' '--arg-under=@files' '-n=@sandboxes' '--name=@sandboxes'
            set arguments '@ask'
        case 'sbx mcp revoke'
            set children
            set flags '--tool::Only these tools' '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '-h::Show help' '--help::Show help'
            set values '--tool=' '-n=@sandboxes' '--name=@sandboxes'
            set arguments '@ask'
        case 'sbx mcp tools'
            set children
            set flags '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '--json::Print JSON' '-h::Show help' '--help::Show help'
            set values '-n=@sandboxes' '--name=@sandboxes'
            set arguments '@ask'
        case 'sbx mcp declassify'
            set children
            set flags '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '-h::Show help' '--help::Show help'
            set values '-n=@sandboxes' '--name=@sandboxes'
            set arguments ''
        case 'sbx mcp log'
            set children
            set flags '--denied::Only refused calls' '--since::Only the last 10m, 2h, 7d' '--last::Only the last N' '--events::Also servers\' starts and ends, and withheld tools' '-f::Keep printing new records' '--follow::Keep printing new records' '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '--json::Print JSON' '-h::Show help' '--help::Show help'
            set values '--since=' '--last=' '-n=@sandboxes' '--name=@sandboxes'
            set arguments '@ask'
        case 'sbx log'
            set children
            set flags '-n::The sandbox, if not this project\'s' '--name::The sandbox, if not this project\'s' '--kind::Only these: egress, mcp, command, policy, approval, lifecycle, rollback' '--since::Only what is newer than this: 30m, 2d, or \'2026-03-01 14:00\'' '--last::Only the last N' '--tail::Only the last N' '--host::Only this host and the names below it' '--denied::Only what was refused' '--secret::Only the uses of this secret' '--unfinished::Only requests that may have had an effect and have no outcome' '--verify::Check the hash chain instead' '--list::List the trails, those of removed sandboxes too' '-f::Keep printing new records' '--follow::Keep printing new records' '--json::Print JSON' '-h::Show help' '--help::Show help'
            set values '-n=@sandboxes' '--name=@sandboxes' '--kind=' '--since=' '--last=' '--tail=' '--host=' '--secret='
            set arguments ''
        case 'sbx top'
            set children
            set flags '--interval::How often to look again' '--once::Print one view and end, as without a terminal' '--json::Print JSON' '-h::Show help' '--help::Show help'
            set values '--interval='
            set arguments ''
        case 'sbx image'
            set children 'build::Add packages and commands to another image' 'ls::List the images' 'rm::Remove images' 'export::Write an image to one file, and print its digest' 'import::Add an image from a file, checking every part against its digest, and print the digest of the whole' 'pull::Download an image, checking it against its digest'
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
        case 'sbx image pull'
            set children
            set flags '--digest::What `sbx image export` printed' '--force::Replace an image of that name' '-h::Show help' '--help::Show help'
            set values '--digest='
            set arguments ''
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
        case 'sbx hook'
            set children 'ls::List the events, and say for each whether its hook can run' 'add::Copy a working example into your hooks folder, and print its path'
            set flags '-h::Show help' '--help::Show help'
            set values
            set arguments ''
        case 'sbx hook ls'
            set children
            set flags '--json::Print JSON' '-h::Show help' '--help::Show help'
            set values
            set arguments ''
        case 'sbx hook add'
            set children
            set flags '-h::Show help' '--help::Show help'
            set values
            set arguments 'before-start after-stop on-denial on-approval-request'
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
        case 'sbx doctor'
            set children
            set flags '--quick::Start no sandbox' '--json::Print JSON' '-h::Show help' '--help::Show help'
            set values
            set arguments ''
        case 'sbx verify'
            set children
            set flags '--json::Print JSON' '-h::Show help' '--help::Show help'
            set values
            set arguments ''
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
