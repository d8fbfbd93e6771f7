"""Carrying a newly trusted sbx.toml over to the project's existing sandboxes. What it dropped goes first."""

from pathlib import Path

from sbx.audit.log import note
from sbx.cli import output
from sbx.cli.policy_changes import recorded
from sbx.cli.setup import ports
from sbx.cli.setup.hooks import set_guest_hooks
from sbx.cli.setup.mcp import McpStep
from sbx.cli.setup.project import Applied, set_project_rules
from sbx.cli.setup.secrets import SecretStep
from sbx.cli.setup.step import Plan
from sbx.config.defaults import Defaults, layered
from sbx.config.options import Options
from sbx.config.settings import load_settings
from sbx.control import client
from sbx.errors import SbxError
from sbx.mcp.grants import McpGrants, grants_path, load_grants
from sbx.policy import forks, presets
from sbx.project import file
from sbx.secrets import grants
from sbx.state import store
from sbx.state.ports import parse_port, published
from sbx.state.sandbox import Sandbox

_RESIZABLE = ("cpus", "memory", "disk")
_FIXED = ("workspace", "mount", "hide", "git", "image", "auth", "max_lifetime")


def update_sandboxes(root: Path, text: str, yes: bool) -> None:
    """Reaches every sandbox even if one fails. Running it again finishes what was left."""
    errors = []
    for sandbox in store.sandboxes():
        path = Applied.path(sandbox)
        if sandbox.project == str(root) and path.exists() and Applied.load(path).text != text:
            try:
                _update(sandbox, text, yes)
            except SbxError as error:
                errors.append(
                    SbxError(
                        f'sandbox "{sandbox.name}" does not follow the file yet: {error.message}',
                        f"{error.hint}; then `sbx trust` again",
                    )
                )
    if errors:
        raise errors[0]


def _update(sandbox: Sandbox, text: str, yes: bool) -> None:
    root = Path(sandbox.project)
    user, project = load_settings().defaults(), file.parse(text, root)
    old = layered(Defaults, user, file.parse(Applied.load(Applied.path(sandbox)).text, root))
    new = layered(Defaults, user, project)
    # A fork gets no grant that it was not given by hand, and a host port can lead to one sandbox only.
    added = Options(
        secret=[] if sandbox.parent else _only(new.secret, old.secret),
        mcp=[]
        if sandbox.parent
        else [text for text in new.mcp if _server(text) in _changed_servers(old, new)],
        publish=_only(new.publish, old.publish) if sandbox.primary else [],
    )
    plan = Plan(sandbox=sandbox, options=added, new=False, yes=yes)
    steps = (SecretStep(), McpStep(), ports.PortStep())
    try:
        _take_back(sandbox, old, new)
        set_project_rules(sandbox, project)
        _set_presets(sandbox, old, new)
        for step in steps:
            step.check(plan)
        try:
            for step in steps:
                step.apply(plan)
        except BaseException:  # or a later version of the file would not know to take them back
            _take_back(sandbox, layered(Defaults, added), Defaults())
            raise
        _set_in_guest(sandbox, old, new)
        Applied(text=text).save(Applied.path(sandbox))
    finally:
        client.reload(sandbox)
    output.notice(f'Sandbox "{sandbox.name}" follows it now.')
    _explain_the_rest(sandbox, old, new)


def _only(these: list[str], not_those: list[str]) -> list[str]:
    return [each for each in these if each not in not_those]


def _server(grant: str) -> str:
    return grant.partition(":")[0].strip()


def _changed_servers(old: Defaults, new: Defaults) -> set[str]:
    """Several items can name one server. Its one grant is taken back, and given anew, as a whole."""
    return {_server(text) for text in set(old.mcp) ^ set(new.mcp)}


def _take_back(sandbox: Sandbox, old: Defaults, new: Defaults) -> None:
    for name in _only(old.secret, new.secret):
        if grants.revoke(sandbox, name):
            note(sandbox, "secret", event="revoked", secret=name)
    for name in (
        _changed_servers(old, new) & {_server(text) for text in old.mcp} & load_grants(sandbox).keys()
    ):
        with McpGrants.edit(grants_path(sandbox)) as stored:
            stored.grants.pop(name, None)
        note(sandbox, "grant", of="mcp", event="revoked", server=name)
    dropped = [parse_port(text) for text in _only(old.publish, new.publish)]
    if stale := [port for port in published(sandbox) if any(ports.satisfies(port, each) for each in dropped)]:
        ports.unpublish(sandbox, *stale)


def _set_presets(sandbox: Sandbox, old: Defaults, new: Defaults) -> None:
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
            output.warn(f'"{sandbox.name}" keeps the preset that you chose; `sbx policy preset` changes it')


def _set_in_guest(sandbox: Sandbox, old: Defaults, new: Defaults) -> None:
    set_guest_hooks(sandbox, new)
    if (old.env, old.agent) != (new.env, new.agent):
        with store.editing(sandbox) as record:
            record.env = {key: value for key, value in record.env.items() if old.env.get(key) != value}
            record.env = new.env | record.env  # what is left came from flags, which win
            if new.agent != old.agent:
                record.agent = new.agent


def _explain_the_rest(sandbox: Sandbox, old: Defaults, new: Defaults) -> None:
    def changed(keys: tuple[str, ...]) -> list[str]:
        different = (key for key in keys if getattr(old, key) != getattr(new, key))
        return [key for key in different if getattr(new, key) != getattr(sandbox, key, ...)]

    name = "" if sandbox.primary else f" -n {sandbox.name}"
    if _only(new.packages + new.setup, old.packages + old.setup):
        output.notice(f"The new packages and set-up commands run at the next `sbx run{name}`.")
    if keys := [key for key in changed(_RESIZABLE) if getattr(new, key)]:
        output.warn(f'"{sandbox.name}" keeps its {" and ".join(keys)}; `sbx resize{name}` changes that')
    if keys := changed(_FIXED):
        output.warn(
            f'"{sandbox.name}" keeps the {" and ".join(keys)} that it was created with; '
            f"`sbx rm {sandbox.name}` and run again to change that"
        )
