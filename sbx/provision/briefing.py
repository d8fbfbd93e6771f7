"""Telling an agent where it is. It is advice: nothing that protects the user depends on it."""

from sbx.policy import presets, store
from sbx.policy.engine import Policy
from sbx.secrets import grants
from sbx.state.container import Container, workspace_folder
from sbx.state.sandbox import SandboxRecord
from sbx.text import one_line, some

_FILES = {
    "mount": "is the user's real project: your edits appear on their machine at once. Their secret files are "
    "hidden, and git's hooks and config are read-only. Dependency folders such as node_modules and .venv may "
    "be mount points of this machine's own: empty them instead of removing them.",
    "sync": "is kept in step with the user's real project, both ways, within a second. What git ignores, "
    "secret files such as .env, git's hooks and config, and databases in use are this machine's own. "
    "Changes to the settings of agents and editors wait for the user's `sbx approve`. "
    "A file named *.sbx-conflict-* is left when you and the user change a file at the same time.",
    "clone": "is a private clone. The user fetches your work with `sbx pull`, except for ignored files.",
    "none": "is a folder of this machine alone. The user fetches files from it with `sbx cp`.",
}


def reach(policy: Policy, most: int = 5) -> str:
    sets = [presets.read(name).description or name for name in policy.presets if name != "locked"]
    places = [text[0].lower() + text[1:] for text in sets]
    own = [rule.target for rule in policy.rules if rule.opens and not rule.source.startswith("preset:")]
    return "; ".join(filter(None, [some(list(dict.fromkeys(own)), most), *places])) or "nothing"


def text(sandbox: SandboxRecord) -> str:
    places = reach(store.load(sandbox), 40)
    lines = [
        "This is the project's container, in a virtual machine made by sbx. You may install what you need."
        if Container.of(sandbox).source
        else "This is a virtual machine made by sbx. You may use sudo, Docker and package managers in it.",
        f"{workspace_folder(sandbox)} {_FILES[sandbox.workspace]}",
        f"A proxy decides what you can reach. When this session began, that was: {places}.",
        "A denied request gets an answer with the reason and an `sbx ...` command. That command works "
        "only on the user's machine: show it to them, and do not look for a way around the denial.",
    ]
    lines += [
        f"${secret.binding.variables[0]} holds a placeholder. Use it as the key: the proxy swaps it in the "
        f"header {' or '.join(secret.binding.headers)} of HTTPS requests to {some(secret.binding.hosts)}, "
        "and nowhere else."
        for secret, _, _ in grants.granted(sandbox)
        if secret.binding.variables and not secret.binding.signs
    ]
    if any(each.secret.binding.signs for each in grants.granted(sandbox)):
        lines.append(
            "The AWS variables hold placeholders. Use them as they are: the proxy signs each request anew."
        )
    return "# You are in a sandbox\n\n" + "".join(f"- {one_line(line)}\n" for line in lines)
