"""Reading sbx.toml. The repository and the agent can both write it, so it is read as hostile."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path

from sbx.base.errors import SbxError
from sbx.base.files import Document
from sbx.config.options import Options
from sbx.config.reader import checking, decode, parse_toml
from sbx.config.schema import same_key
from sbx.config.settings import Defaults, checked_guest_only
from sbx.policy.rules import Rule, RuleSpec, make_rule, split_hosts
from sbx.sandbox import remotes

NAME = "sbx.toml"
_MAX_SIZE = 64 * 1024
# The default is sync, so an untrusted file cannot ask for a mount.
_MODES = ("mount", None, "sync", "clone", "none")


class ProjectFile(Defaults, kw_only=True, forbid_unknown_fields=True):
    # Names of more folders to keep on the guest's own disk.
    guest_only: list[str] = []
    # Hosts that the sandbox must not reach, written as for `sbx policy deny`.
    deny: list[str] = []
    # Rules that allow requests, each a `[[rule]]` table.
    rule: list[RuleSpec] = []

    def __post_init__(self) -> None:
        super().__post_init__()
        self.guest_only = checked_guest_only(self.guest_only)
        for key in ("allow", "deny", "rule"):
            for at, item in enumerate(getattr(self, key)):
                with checking(key, at):
                    for each in [item] if isinstance(item, RuleSpec) else split_hosts([item]):
                        make_rule(each)
        self.allow, self.deny = split_hosts(self.allow), split_hosts(self.deny)

    @property
    def allowed(self) -> list[str | RuleSpec]:
        return [*self.allow, *self.rule]


class Sent(Document):
    """A client's sbx.toml. It is kept apart from the copy of its project, which has only what git sees."""

    text: str | None = None


def sent_path(root: Path) -> Path:
    return root.parent.with_suffix(".project.json")


def read_text(root: Path) -> str | None:
    """None if there is no such file. A link or a pipe is refused: it could lead anywhere, or block."""
    if remotes.client_folder(root) and sent_path(root).exists():
        return Sent.load(sent_path(root)).text
    path = root / NAME
    try:
        if stat.S_ISREG(path.lstat().st_mode):
            with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                data = file.read(_MAX_SIZE + 1) or b""
            if len(data) > _MAX_SIZE:
                raise SbxError(f"{path} is larger than 64K", "move long commands into a script")
            return decode(data, path)
    except FileNotFoundError:
        return None
    raise SbxError(f"{path} is not a regular file", "replace it with one")


def parse(text: str, root: Path) -> ProjectFile:
    return parse_toml(text, ProjectFile, root / NAME)


def resolved_mount(mount: str, root: Path) -> str:
    """HOST[:GUEST][:ro] with the real path of HOST, which may be relative to the project."""
    host, colon, rest = mount.partition(":")
    real = os.path.realpath(root / os.path.expanduser(host))
    if ":" in real:
        raise SbxError(f"mount {mount} leads to {real}, which holds a colon", "rename that folder")
    return real + colon + rest


def with_rules(text: str, rules: Iterable[Rule], root: Path) -> str:
    """The text with a [[rule]] for each that it lacks. Comments and layout stay."""
    import tomlkit

    contents, document = parse(text, root), tomlkit.parse(text)
    had = set(map(make_rule, contents.allowed))
    key = same_key("rule", document) or "rule"
    for rule in rules:
        if rule not in had:
            document.setdefault(key, tomlkit.aot()).append(rule.as_table())
    changed = tomlkit.dumps(document)
    if len(changed.encode()) > _MAX_SIZE:
        raise SbxError(f"{NAME} would grow past 64K", "choose fewer rules, with --accept")
    parse(changed, root)
    return changed


def restrictions_of(contents: ProjectFile, given: Options) -> ProjectFile:
    """The settings that are stricter than `given`. They only take from a sandbox, and so need no trust."""
    lifetime = contents.max_lifetime
    shorter = lifetime and (not given.max_lifetime or lifetime < given.max_lifetime)
    stricter = _MODES.index(contents.workspace) > _MODES.index(given.workspace)
    return ProjectFile(
        workspace=contents.workspace if stricter else None,
        git="ro" if contents.git == "ro" else None,
        hide=[glob for glob in contents.hide if not glob.strip().startswith("!")],
        deny=contents.deny,
        preset=["locked"] if contents.preset == ["locked"] else [],
        max_lifetime=lifetime if shorter else None,
    )


def only_restricts(contents: ProjectFile) -> bool:
    return restrictions_of(contents, Options()) == contents
