"""An agent's profile: one TOML file that says how to install, set up and start it."""

import re
from pathlib import Path
from typing import Any

from msgspec import field

from sbx.agents.access import Access, Login, Provider
from sbx.agents.profile_checks import Seeds, check_paths, check_rules, check_variables
from sbx.config.reader import Section, parse_toml, read_text, read_toml, require
from sbx.config.settings import guest_arch
from sbx.errors import SbxError, UsageError
from sbx.policy.rules import RuleSpec
from sbx.state import paths

NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,31}")
VERSION = re.compile(r"[0-9][0-9A-Za-z.+_-]{0,63}")
_PACKAGE = re.compile(r"(?:@[\w.-]+/)?\w[\w.-]*", re.ASCII)
_NATIVE = re.compile(rf"{_PACKAGE.pattern}@[\w.+-]*\{{version\}}[\w.+-]*", re.ASCII)
_PROGRAM = re.compile(r"\w[\w.+-]*", re.ASCII)


class Install(Section, kw_only=True):
    version: str
    npm: str | None = None
    pip: str | None = None
    script: str | None = None
    # The npm package that holds the Linux program itself, when `npm` only picks among such packages. It is
    # unpacked as it is, without dependencies or scripts.
    npm_native: str | None = None
    # Further packages to unpack with it, each as name@version.
    npm_beside: list[str] = []
    npm_scripts: bool = True
    # What the installation may reach besides the package registries.
    allow: list[str] = []
    # By command name, its path in the installation. By default the profile's command, at its usual place.
    programs: dict[str, str] = {}

    def __post_init__(self) -> None:
        ways = [key for key in ("npm", "pip", "script") if getattr(self, key) is not None]
        require(len(ways) == 1, (), "there must be one way to install", "give one of npm, pip and script")
        exact = VERSION.fullmatch(self.version)
        require(exact, "version", f"{self.version!r} is not an exact version", 'write it like "1.2.3"')
        package = self.npm or self.pip or ""
        named = self.script is not None or _PACKAGE.fullmatch(package)
        require(named, ways[0], f"{package!r} is not a package name", "the version has a key of its own")
        native = self.npm_native is None or (self.npm and _NATIVE.fullmatch(self.npm_native))
        require(native, "npm_native", "npm_native needs npm and a version", 'write it like "name@{version}"')
        for package, _, version in (each.rpartition("@") for each in self.npm_beside):
            whole = self.npm_native and _PACKAGE.fullmatch(package) and VERSION.fullmatch(version)
            require(whole, "npm_beside", "npm_beside needs npm_native and versions", 'write ["name@1.2.3"]')
        for name in self.programs:
            require(
                _PROGRAM.fullmatch(name), "programs", f"{name!r} is not a command name", "leave out folders"
            )
        check_paths("programs", *self.programs.values())
        check_rules("allow", self.allow)


class Mcp(Section, kw_only=True):
    file: str
    table: str
    entry: dict[str, Any]

    def __post_init__(self) -> None:
        check_paths("file", self.file, settings=True)


class Personal(Section, kw_only=True):
    """The allow list of what is copied from the user's own set-up of this agent."""

    folder: str
    # The variable that moves the folder on the host.
    variable: str | None = None
    copy: list[str] = []
    # By file, the keys to take from it. A dot leads into a table.
    settings: dict[str, list[str]] = {}

    def __post_init__(self) -> None:
        check_paths("folder", self.folder)
        check_paths("copy", *self.copy)
        check_paths("settings", *self.settings, settings=True)


class Editor(Section, kw_only=True):
    """How to start its Agent Client Protocol server."""

    command: list[str]
    env: dict[str, str] = {}
    # An adapter, for an agent that does not speak the protocol itself. Its program is the command.
    install: Install | None = None

    def __post_init__(self) -> None:
        require(self.command and self.command[0], "command", "the command is empty", 'write it like ["name"]')
        check_variables(self.env)

    @property
    def adapter(self) -> "Profile | None":
        return Profile(command=self.command, install=self.install) if self.install else None


class Profile(Section, kw_only=True):
    description: str = ""
    command: list[str]
    # Added after `command` when the agent has a terminal.
    terminal_args: list[str] = []
    # Added after `command` to have it do one task without a terminal. "{task}" stands for the task.
    task_args: list[str] = []
    install: Install | None = None
    env: dict[str, str] = {}
    files: Seeds = {}
    # Rules that hold however the agent signs in: for a model that needs no key, say.
    model: list[str | RuleSpec] = []
    # Requests, as HOST/PATH, that the agent makes by itself and does well without. A summary leaves them out.
    needless: list[str] = []
    # Variables that are copied from the host, if it sets them. They may be written with '*'. None may hold
    # a secret.
    from_host: list[str] = []
    # By the name of a secret, in order of preference.
    keys: dict[str, Access] = {}
    login: Login | None = None
    provider: Provider = field(default_factory=Provider)
    mcp: Mcp | None = None
    personal: Personal | None = None
    acp: Editor | None = None
    # Where the agent reads its user's instructions. sbx adds its own to the first that the user has, or else
    # writes the last.
    instructions: list[str] = []

    def __post_init__(self) -> None:
        require(self.command and self.command[0], "command", "the command is empty", 'write it like ["name"]')
        findable = all(map(_PROGRAM.fullmatch, self.programs))
        require(findable, "command", f"{self.command[0]!r} is not a command name", 'write ["name", "--flag"]')
        check_rules("model", self.model)
        check_variables(self.env | {each.replace("*", "_"): "" for each in self.from_host})
        check_paths("files", *self.files, settings=True)
        check_paths("instructions", *self.instructions)

    @property
    def home_files(self) -> list[str]:
        """Paths that show where in the home folder it keeps its settings and its login."""
        ways = [*self.keys.values(), *filter(None, [self.login])]
        seeds = [
            self.files,
            *(each.files for each in ways),
            *(each.gateway.files for each in ways if each.gateway),
        ]
        found = [*self.instructions, *(path for each in seeds for path in each)]
        found += [self.mcp.file] if self.mcp else []
        found += [self.login.token_file] if self.login else []
        return found + ([f"{self.personal.folder}/*"] if self.personal else [])

    @property
    def programs(self) -> dict[str, str]:
        if self.install is None:
            return {}
        usual = "node_modules/.bin" if self.install.npm else "bin"
        return self.install.programs or {self.command[0]: f"{usual}/{self.command[0]}"}


def own_folder() -> Path:
    return paths.config_dir() / "agents"


def sources() -> dict[str, Path]:
    """A profile of the user's replaces the shipped one of that name. Projects cannot bring their own."""
    folders = (paths.shipped("profiles") / "agents", own_folder())
    found = {path.stem: path for folder in folders for path in folder.glob("[!.]*.toml")}
    return dict(sorted(found.items()))


def load(name: str) -> Profile:
    known = sources()
    if name not in known:
        import difflib

        close = difflib.get_close_matches(name.lower(), known, 1)
        choices = f"choose from {', '.join(known)}; a command goes after --"
        raise UsageError(f"there is no agent {name!r}", f"did you mean {close[0]}?" if close else choices)
    if not NAME.fullmatch(name):
        raise SbxError(
            f"{known[name]}: {name!r} is not a valid agent name",
            "rename the file, using up to 32 small letters, digits, '-' and '_'",
        )
    text = read_text(known[name])
    return parse_toml(guest_arch().fill(text), Profile, known[name])


def installable() -> dict[str, Profile]:
    """By the name of its layer: every agent, their adapters for editors, and the Dev Containers tool."""
    agents = {name: load(name) for name in sources()}
    adapters = {
        f"{name}-acp": each.acp.adapter for name, each in agents.items() if each.acp and each.acp.adapter
    }
    return agents | adapters | {"devcontainer": devcontainer_tool()}


def devcontainer_tool() -> Profile:
    return read_toml(paths.shipped("profiles") / "devcontainer.toml", Profile)
