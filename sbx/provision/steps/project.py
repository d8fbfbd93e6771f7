"""Bringing the user's defaults and a trusted sbx.toml to a sandbox."""

from pathlib import Path
from typing import Any, ClassVar

from msgspec.structs import asdict, replace

from sbx import events
from sbx.config.defaults import Defaults, layered
from sbx.config.options import Options
from sbx.config.settings import load_settings
from sbx.errors import SbxError
from sbx.policy import forks, presets
from sbx.project import file, trust
from sbx.provision.rules import recorded, set_rules
from sbx.provision.steps.base import Change, Step
from sbx.state import listeners, store
from sbx.state.files import SandboxDocument
from sbx.state.ports import parse_port
from sbx.state.sandbox import SandboxRecord

_RESIZABLE = ("cpus", "memory", "disk")
_FIXED = ("workspace", "mount", "hide", "git", "image", "auth", "max_lifetime")


class Applied(SandboxDocument):
    """The sbx.toml that a sandbox follows, kept so that a later `sbx trust` can take its grants back."""

    NAME: ClassVar[str] = "project.json"

    text: str = ""


def follows_a_file(sandbox: SandboxRecord) -> bool:
    """Also while the project has none. Only sandboxes that were made without defaults never do."""
    return (sandbox.folder / Applied.NAME).exists()


class ProjectStep(Step):
    def resolve(self, change: Change) -> None:
        if change.new:
            if change.spec.use_defaults:
                _add_defaults(change)
        elif change.spec.project_file is not None:
            _compare_files(change, change.spec.project_file)
        elif change.spec.start and follows_a_file(change.sandbox):
            _warn_if_untrusted(Path(change.sandbox.project))

    def revoke(self, change: Change) -> None:
        if change.old_defaults and change.defaults:
            _set_rules(change)
            _set_presets(change.sandbox, change.old_defaults, change.defaults)

    def apply(self, change: Change) -> None:
        sandbox, text = change.sandbox, change.spec.project_file
        if text is None:
            return
        if old_and_new := change.old_defaults and change.defaults and (change.old_defaults, change.defaults):
            _set_variables_and_agent(sandbox, *old_and_new)
        else:
            _set_rules(change)
        Applied(text=text).store(sandbox)
        if old_and_new:
            events.notice(f'Sandbox "{sandbox.name}" follows it now.')
            _explain_the_rest(sandbox, *old_and_new)

    def fork(self, parent: SandboxRecord, child: SandboxRecord, inherit_grants: bool) -> None:
        if follows_a_file(parent):
            Applied.of(parent).store(child)

    def describe(self, sandbox: SandboxRecord) -> dict[str, Any]:
        return {"project_file": f"{sandbox.project}/{file.NAME}" if Applied.of(sandbox).text else None}


def _add_defaults(change: Change) -> None:
    """The spec goes over the trusted sbx.toml, which goes over the user's settings."""
    root, user = Path(change.sandbox.project), load_settings().defaults()
    user.mount = [file.resolved_mount(each, root) for each in user.mount]
    trusted = trust.load(root) or trust.Trusted()
    trust.check_mounts(root, trusted)
    _warn_if_untrusted(root)
    project = trusted.contents(root)
    project.allow = []  # they are stored under a source of their own
    for each in (user, project):
        each.publish = [text for text in each.publish if _is_free(text, change.spec)]
    change.defaults = layered(Defaults, user, project)
    merged = layered(Options, change.defaults, change.spec)
    change.spec = replace(change.spec, **asdict(merged), project_file=trusted.text)


def _is_free(text: str, wanted: Options) -> bool:
    """A second sandbox of one project cannot have the file's ports too, and must still be possible."""
    port = parse_port(text)
    if any(each.guest_port == port.guest_port for each in map(parse_port, wanted.publish)):
        return False
    try:
        for each in listeners.bind(port):
            each.close()
    except SbxError as error:
        events.warn(f"port {port.guest_port} is not published: {error.message}; {error.hint}")
        return False
    return True


def _warn_if_untrusted(root: Path) -> None:
    if warning := trust.warning(root):
        events.warn(warning)


def _compare_files(change: Change, text: str) -> None:
    sandbox, root, user = change.sandbox, Path(change.sandbox.project), load_settings().defaults()
    old = change.old_defaults = layered(Defaults, user, file.parse(Applied.of(sandbox).text, root))
    new = change.defaults = layered(Defaults, user, file.parse(text, root))
    # Several items can name one server. Its one grant is taken back, and given anew, as a whole.
    servers = {_server(each) for each in set(old.mcp) ^ set(new.mcp)}

    def only_in(these: Defaults, those: Defaults) -> Options:
        return Options(
            secret=[each for each in these.secret if each not in those.secret],
            publish=[each for each in these.publish if each not in those.publish],
            mcp=[each for each in these.mcp if _server(each) in servers],
        )

    change.dropped = only_in(old, new)
    # A fork gets no grant that it was not given by hand, and a host port can lead to one sandbox only.
    added = Options() if sandbox.parent else only_in(new, old)
    ports = added.publish if sandbox.primary else []
    change.spec = replace(change.spec, secret=added.secret, mcp=added.mcp, publish=ports)


def _server(grant: str) -> str:
    return grant.partition(":")[0].strip()


def _set_rules(change: Change) -> None:
    project = file.parse(change.spec.project_file or "", Path(change.sandbox.project))
    set_rules(change.sandbox, "project", [*project.allow, *project.rule], project.deny)


def _set_presets(sandbox: SandboxRecord, old: Defaults, new: Defaults) -> None:
    if old.preset == new.preset:
        return
    wanted = presets.checked(new.preset)
    with recorded(sandbox) as stored:
        given = {name.strip() for word in old.preset for name in word.split(",")}
        if sandbox.parent:
            forks.follow_presets(stored, wanted)
        elif set(stored.presets or ()) == given:
            stored.presets = wanted or None  # None goes back to the user's global choice
        elif stored.presets != wanted:
            events.warn(f'"{sandbox.name}" keeps the preset that you chose; `sbx policy preset` changes it')


def _set_variables_and_agent(sandbox: SandboxRecord, old: Defaults, new: Defaults) -> None:
    if (old.env, old.agent) != (new.env, new.agent):
        with store.editing(sandbox) as record:
            record.env = {key: value for key, value in record.env.items() if old.env.get(key) != value}
            record.env = new.env | record.env  # what is left came from flags, which win
            if new.agent != old.agent:
                record.agent = new.agent


def _explain_the_rest(sandbox: SandboxRecord, old: Defaults, new: Defaults) -> None:
    def changed(keys: tuple[str, ...]) -> list[str]:
        different = (key for key in keys if getattr(old, key) != getattr(new, key))
        return [key for key in different if getattr(new, key) != getattr(sandbox, key, ...)]

    name = "" if sandbox.primary else f" -n {sandbox.name}"
    if {*new.packages, *new.setup} - {*old.packages, *old.setup}:
        events.notice(f"The new packages and set-up commands run at the next `sbx run{name}`.")
    if keys := [key for key in changed(_RESIZABLE) if getattr(new, key)]:
        events.warn(f'"{sandbox.name}" keeps its {" and ".join(keys)}; `sbx resize{name}` changes that')
    if keys := changed(_FIXED):
        events.warn(
            f'"{sandbox.name}" keeps the {" and ".join(keys)} that it was created with; '
            f"`sbx rm {sandbox.name}` and run again to change that"
        )
