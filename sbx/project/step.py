"""Bringing the user's defaults and a trusted sbx.toml to a sandbox."""

import contextlib
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from sbx.base import events
from sbx.base.errors import SbxError
from sbx.base.text import some
from sbx.base.values import Duration, Size, parse_port
from sbx.config.options import Options
from sbx.config.reader import convert
from sbx.config.settings import Defaults, layered, load_settings
from sbx.policy import presets
from sbx.policy.rules import make_rule
from sbx.policy.store import follow_presets, recorded, set_rules
from sbx.ports import record
from sbx.project import applied, file, trust
from sbx.project.applied import Applied, follows_a_file
from sbx.project.file import ProjectFile
from sbx.project.trust import effects
from sbx.sandbox import client, following, remotes, store
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.step import Change, Step
from sbx.workspace.record import Workspace

_FIXED = ("workspace", "mount", "hide", "git", "image", "auth", "max_lifetime", *applied.RESIZABLE)


class ProjectStep(Step):
    def resolve(self, change: Change) -> None:
        if change.new:
            if change.spec.use_defaults:
                _add_defaults(change)
        elif change.spec.project_file is not None:
            compare_files(change, change.spec.project_file)
            change.hide = _hidden_by(file.parse(change.spec.project_file, Path(change.sandbox.project)))
        elif change.spec.start and follows_a_file(change.sandbox):
            _read_unreviewed_file(change)

    def started(self, change: Change) -> None:
        if not change.new:
            applied.warn_of_pending(change.sandbox)

    def revoke(self, change: Change) -> None:
        if change.old_defaults and change.defaults:
            _set_rules(change)
            if holder := following.holder_of_defaults(change.sandbox):
                _set_presets(holder, change.old_defaults, change.defaults)
        elif change.denied:
            _add_denials(change)

    def apply(self, change: Change) -> None:
        sandbox, text = change.sandbox, change.spec.project_file
        if text is None:
            return
        old, new = change.old_defaults, change.defaults
        if old and new:
            _set_variables_and_agent(sandbox, old, new)
        else:
            _set_rules(change)
        if sandbox.is_live:
            with Workspace.editing(sandbox) as record:
                record.guest_only = file.parse(text, Path(sandbox.project)).guest_only
        unmet = _unmet(sandbox, old, new) if old and new else {}
        Applied(text=text, unmet=unmet, restrictions=change.restrictions).store(sandbox)
        if old and new:
            events.notice(f'Sandbox "{sandbox.name}" {"follows it now" if text else "no longer follows it"}.')
            _explain_the_rest(sandbox, old, new)

    def fork(self, parent: SandboxRecord, child: SandboxRecord, inherit_grants: bool) -> None:
        if follows_a_file(parent):
            Applied.of(parent).store(child)
        if parent.task and parent.checkout:  # the copy is no task, and must still hear of a revocation
            child.checkout = str(trust.roots_of(parent).trusted)

    def withdraw(self, sandbox: SandboxRecord) -> None:
        if follows_a_file(sandbox):
            Applied().store(sandbox)  # so that `sbx trust` gives it the file's grants again

    def describe(self, sandbox: SandboxRecord) -> dict[str, Any]:
        path = trust.roots_of(sandbox).trusted / file.NAME
        return {"project_file": str(path) if Applied.of(sandbox).text else None}


def _user_defaults(sandbox: SandboxRecord) -> Defaults:
    own, sent = load_settings().defaults(), remotes.origin_of(sandbox.project)
    return layered(Defaults, own, convert(sent.defaults, Defaults)) if sent else own


def _add_defaults(change: Change) -> None:
    """The spec goes over the trusted sbx.toml, which goes over the user's settings."""
    sandbox, user = change.sandbox, _user_defaults(change.sandbox)
    roots = trust.roots_of(sandbox)
    root = roots.trusted
    user.mount = [file.resolved_mount(each, Path(sandbox.users_folders[0])) for each in user.mount]
    trusted = trust.checked(root)
    if not (trusted.text or sandbox.task):
        _explain_doubted_link(root)
    project = trusted.contents(root)
    change.guest_only = project.guest_only
    project.allow = []  # they are stored under a source of their own
    for each in () if remotes.client_folder(root) else (user, project):
        each.publish = [text for text in each.publish if not sandbox.task and can_publish(text, change.spec)]
    change.defaults = layered(Defaults, user, project)
    stricter = _untrusted_restrictions(roots, change.spec, change.defaults, has_trusted=bool(trusted.text))
    change.denied, change.restrictions = stricter.deny, effects(stricter)
    merged = layered(Options, change.defaults, stricter, change.spec)
    if merged.workspace not in (None, "sync") or remotes.client_folder(root):
        merged.include = change.spec.include  # a file serves every mode, so only the flag is an error
    change.spec = replace(change.spec, **asdict(merged), project_file=trusted.text)


def _explain_doubted_link(root: Path) -> None:
    checkout, planter = store.main_checkout(root)
    if checkout and planter and trust.load(checkout):
        events.warn(
            f'this worktree does not share the trust of {checkout}, since sandbox "{planter.name}" could '
            "have forged the link between them; `sbx trust` trusts it by itself"
        )


def _untrusted_restrictions(
    roots: trust.Roots, flags: Options, defaults: Defaults, has_trusted: bool
) -> ProjectFile:
    is_undecided = not has_trusted and (flags.workspace or defaults.workspace) is None
    contents = trust.unreviewed_if_readable(roots, decides_workspace=is_undecided)
    stricter = file.restrictions_of(contents or ProjectFile(), defaults)
    for key in ("workspace", "git", "preset", "max_lifetime"):
        if getattr(flags, key):
            setattr(stricter, key, getattr(ProjectFile(), key))
    _announce_restrictions(stricter)
    if has_trusted or not (contents and file.only_restricts(contents)):
        trust.warn_if_untrusted(roots)
    return stricter


def _announce_restrictions(stricter: ProjectFile) -> None:
    if lines := effects(stricter):
        events.notice(f"{file.NAME} needs no trust for this: it {some(lines)}.")


def can_publish(text: str, wanted: Options) -> bool:
    """A second sandbox of one project cannot have the file's ports too, and must still be possible."""
    port = parse_port(text)
    if any(each.guest_port == port.guest_port for each in map(parse_port, wanted.publish)):
        return False
    try:
        for each in record.bind_port(port):
            each.close()
    except SbxError as error:
        events.warn(f"port {port.guest_port} is not published: {error.message}; {error.hint}")
        return False
    return True


def is_in_force(contents: ProjectFile, applied: Applied) -> bool:
    """Whether an untrusted file only restricts, and a run gives the sandbox all that and no other file's."""
    is_same = {*effects(contents)} == {*applied.restrictions, *effects(ProjectFile(hide=contents.hide))}
    return not applied.text and file.only_restricts(contents) and is_same


def _hidden_by(contents: ProjectFile) -> list[str]:
    return file.restrictions_of(contents, Options()).hide


def _add_denials(change: Change) -> None:
    """Only `sbx trust` takes one away, or the agent could do so by editing the file."""
    with recorded(change.sandbox) as stored:
        stored.add(make_rule(each, source="project", deny=True) for each in change.denied)
    client.reload(change.sandbox)
    with Applied.editing(change.sandbox) as applied:
        applied.restrictions = change.restrictions
    _announce_restrictions(ProjectFile(deny=change.denied))


def _read_unreviewed_file(change: Change) -> None:
    """Of its restrictions, only `deny` and `hide` can reach a sandbox that exists."""
    sandbox = change.sandbox
    root, roots, applied = Path(sandbox.project), trust.roots_of(sandbox), Applied.of(sandbox)
    contents = trust.unreviewed_if_readable(roots)
    for host in contents.deny if contents else ():
        if (line := effects(ProjectFile(deny=[host]))[0]) not in applied.restrictions:
            change.denied.append(host)
            applied.restrictions.append(line)
    change.restrictions = applied.restrictions
    with contextlib.suppress(SbxError):  # trusted under a version of sbx that knew other keys
        trusted = file.parse(applied.text, root)
        change.hide = _hidden_by(trusted)
        if not remotes.client_folder(root):
            change.usual_env_files = layered(Defaults, _user_defaults(sandbox), trusted).env_file
    change.hide += _hidden_by(contents or ProjectFile())
    if contents and is_in_force(contents, applied):
        return
    trust.warn_if_untrusted(roots)
    stricter = file.restrictions_of(contents or ProjectFile(), Options(workspace=sandbox.workspace))
    if stricter.workspace:
        events.warn(
            f'{file.NAME} asks for the workspace {stricter.workspace}, but "{sandbox.name}" was created as a '
            f"{sandbox.workspace}; `sbx rm {sandbox.name}` and run again to change that"
        )


def compare_files(change: Change, text: str) -> None:
    sandbox, root, user = change.sandbox, Path(change.sandbox.project), _user_defaults(change.sandbox)
    old = change.old_defaults = layered(Defaults, user, file.parse(Applied.of(sandbox).text, root))
    new = change.defaults = layered(Defaults, user, file.parse(text, root))
    # Several items can name one server. Its one grant is taken back, and given anew, as a whole.
    servers = {_server(each) for each in set(old.mcp) ^ set(new.mcp)}

    def only_in(these: Defaults, those: Defaults) -> Options:
        return Options(
            secret=[each for each in these.secret if each not in those.secret],
            publish=[each for each in these.publish if each not in those.publish],
            mcp=[each for each in these.mcp if _server(each) in servers],
            include=[each for each in these.include if each not in those.include],
        )

    change.dropped = only_in(old, new)
    # A fork gets no grant that it was not given by hand, and a host port can lead to one sandbox only.
    added = Options() if sandbox.parent else only_in(new, old)
    ports = added.publish if sandbox.primary else []
    include = new.include if sandbox.workspace == "sync" and new.include != old.include else []
    change.spec = replace(change.spec, secret=added.secret, mcp=added.mcp, publish=ports, include=include)


def _server(grant: str) -> str:
    return grant.partition(":")[0].strip()


def _set_rules(change: Change) -> None:
    project = file.parse(change.spec.project_file or "", Path(change.sandbox.project))
    set_rules(change.sandbox, "project", project.allowed, [*project.deny, *change.denied])


def _set_presets(sandbox: SandboxRecord, old: Defaults, new: Defaults) -> None:
    if old.preset == new.preset:
        return
    wanted = presets.checked(new.preset)
    with recorded(sandbox) as stored:
        given = {name.strip() for word in old.preset for name in word.split(",")}
        if sandbox.parent:
            follow_presets(sandbox, stored, wanted)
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


def _unmet(sandbox: SandboxRecord, old: Defaults, new: Defaults) -> dict[str, Any]:
    earlier = Applied.of(sandbox).unmet
    keys = (key for key in _FIXED if key in earlier or getattr(old, key) != getattr(new, key))
    values = {key: msgspec.to_builtins(getattr(new, key), enc_hook=_number) for key in keys}
    # A key that the file no longer has asks for nothing.
    return {key: value for key, value in values.items() if value and applied.differs(sandbox, key, value)}


def _number(value: Size | Duration) -> float:
    return int(value) if isinstance(value, Size) else float(value)


def _explain_the_rest(sandbox: SandboxRecord, old: Defaults, new: Defaults) -> None:
    name = "" if sandbox.primary else f" -n {sandbox.name}"
    if {*new.packages, *new.setup} - {*old.packages, *old.setup}:
        events.notice(f"The new packages and set-up commands run at the next `sbx run{name}`.")
    if (old.devcontainer, old.from_) != (new.devcontainer, new.from_):
        switch = "--devcontainer" if new.devcontainer else "--no-devcontainer"
        flag = f"--from {new.from_}" if new.from_ else switch
        events.warn(f'"{sandbox.name}" changes its container only with `sbx upgrade{name} {flag}`')
    if keys := [key for key in _FIXED if getattr(old, key) and not getattr(new, key)]:
        events.warn(f'"{sandbox.name}" keeps the {" and ".join(keys)} that it was created with')
    applied.warn_of_pending(sandbox)
