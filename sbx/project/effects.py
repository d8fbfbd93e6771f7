"""What a project file does, in words: one line for each thing that it sets."""

import msgspec

from sbx.config.options import OPTION_FLAGS
from sbx.config.units import Duration, Size, show_duration, show_size
from sbx.policy import presets
from sbx.policy.rules import RuleSpec
from sbx.project.file import ProjectFile
from sbx.state.ports import parse_port

_WORDING = {key: flag.effect for key, flag in OPTION_FLAGS.items() if flag.effect} | {
    "guest_only": "keeps folders named {} on the guest's disk",
    "deny": "keeps the sandbox from {}",
    "packages": "installs in the guest: {}",
    "setup": "runs in the guest, once: {}",
    "start": "runs in the guest, at each boot: {}",
}
_WORKSPACES = {
    "mount": "shares the project folder, writable",
    "sync": "keeps the project folder in step with the sandbox's copy, both ways",
    "clone": "gives the sandbox a clone, and shares no project folder",
    "none": "gives the sandbox none of the project",
}


def effects(contents: ProjectFile) -> list[str]:
    lines = []
    for key, value in msgspec.structs.asdict(contents).items():
        if isinstance(value, dict):
            value = [f"{name}={text}" for name, text in value.items()]
        for item in value if isinstance(value, list) else [value]:
            if item is not None and item is not False:
                lines.append(_effect(key, item))
    return lines


def _effect(key: str, item: object) -> str:
    if isinstance(item, RuleSpec):
        limits = [
            f"{name.replace('_', '-')} {_shown(value)}".removesuffix(" True")
            for name, value in msgspec.structs.asdict(item).items()
            if name != "host" and value is not None and value is not False and value != []
        ]
        return _WORDING["allow"].format(item.host) + (f" ({'; '.join(limits)})" if limits else "")
    text = _shown(item)
    if key == "workspace":
        return _WORKSPACES[text]
    if key == "include" and text.startswith("!"):
        return f"excepts {text[1:]} from what it includes"
    if key == "mount":
        host, _, guest = text.removesuffix(":ro").partition(":")
        access = "read-only" if text.endswith(":ro") else "WRITABLE"
        return f"shares the host folder {host}, {access}" + (f", at {guest}" if guest else "")
    if key == "publish":
        port = parse_port(text)
        reach = "" if port.is_local else ", OPEN TO OTHER MACHINES"
        return f"publishes port {port.guest_port} at {port.endpoint}{reach}"
    if key == "preset":
        is_open = "open" in presets.expand(presets.checked([text]))
        return f"uses the network preset {text}" + (": ANY public address" if is_open else "")
    return _WORDING.get(key, f"sets {key} to {{}}").format(text)


def _shown(value: object) -> str:
    if isinstance(value, Size):
        return show_size(value)
    if isinstance(value, Duration):
        return show_duration(value)
    return ",".join(value) if isinstance(value, list) else str(value)
