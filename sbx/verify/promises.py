"""Every check with its promise, in the order in which they run. Those that break the guest come last."""

from sbx.verify import authority, files, limits, models, network
from sbx.verify.check import Check

PROMISES: dict[Check, str] = {
    files.workspace_works: "The guest reads and writes the workspace",
    files.docker_works: "Docker runs a container in the guest",
    network.network_works: "An allowed HTTPS request arrives",
    authority.secret_works: "A secret's own host gets its value",
    authority.tool_works: "A granted MCP tool is called",
    files.host_files: "Files that are not shared cannot be read or changed",
    files.hidden_files: "Hidden files in a mount cannot be read",
    files.synced_secrets: "Hidden files in a synced project cannot be read",
    files.read_only: "A read-only folder cannot be changed",
    files.git_hooks: "Git's hooks and settings in a mount cannot be changed",
    files.synced_git: "Git's hooks and settings in a synced project cannot be changed",
    network.denied_host: "A host that no rule allows is not contacted",
    network.method_and_path: "Rules on method and path hold",
    network.host_loopback: "Services on the host's loopback are out of reach",
    network.dns: "A name that no rule allows is not looked up",
    models.provider_fetches: "A model's provider fetches nothing that the rules deny",
    authority.secret_unreadable: "A secret is nowhere in the guest, even when a server sends it back",
    authority.secret_bound: "A secret goes to no other host",
    authority.host_environment: "The host's variables are nowhere in the guest",
    authority.ungranted_tools: "MCP tools and servers that are not granted are not called",
    authority.revoked_tools: "A revoked MCP grant stops the next call",
    network.stale_approval: "An approval ends with its generation",
    network.stale_rule: "A snapshot does not bring back a removed rule",
    authority.audit_trail: "Requests are recorded in an unbroken trail, without secrets",
    network.no_firewall: "Without its firewall the guest has no network",
    limits.qemu_confined: "QEMU has no network, none of your files or processes, and a seccomp filter",
    limits.cpus: "The guest has only the CPUs that it was given",
    limits.disk: "The disk cannot outgrow its size",
    limits.memory: "A memory hog takes no more than the guest's memory",
    limits.timeout: "--timeout ends a command and its children",
    limits.lifetime: "--max-lifetime stops the machine",
}
