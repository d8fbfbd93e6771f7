"""An agent's profile: one TOML file that says how to install, set up and start it."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from msgspec import field
from msgspec.structs import replace

from sbx.agents.settings_file import fill
from sbx.base import paths
from sbx.base.errors import SbxError, UsageError
from sbx.config.reader import Section, checking, parse_toml, read_text, read_toml, require
from sbx.config.settings import VARIABLE, guest_arch
from sbx.policy.rules import RuleSpec, make_rule
from sbx.secrets.logins import Issuer

NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,31}")
VERSION = re.compile(r"[0-9][0-9A-Za-z.+_-]{0,63}")
_PACKAGE = re.compile(r"(?:@[\w.-]+/)?\w[\w.-]*", re.ASCII)
_NATIVE = re.compile(rf"{_PACKAGE.pattern}@[\w.+-]*\{{version\}}[\w.+-]*", re.ASCII)
_PROGRAM = re.compile(r"\w[\w.+-]*", re.ASCII)
SETTINGS_FORMATS = (".json", ".jsonc", ".toml")

# By path below the home folder: the settings that the file should hold.
Seeds = dict[str, dict[str, Any]]


def _check_paths(key: str, *written: str, settings: bool = False) -> None:
    for text in written:
        path = PurePosixPath(text)
        inside = path.parts and not path.is_absolute() and ".." not in path.parts and text[0] != "~"
        valid = inside and text.isprintable()
        require(valid, key, f"{text!r} is not a relative path", "leave out '~/' and '..'")
        known = not settings or path.suffix in SETTINGS_FORMATS
        require(known, key, f"sbx cannot edit {text!r}", "name a .json, .jsonc or .toml file")


def _check_variables(env: dict[str, str]) -> None:
    for name, value in env.items():
        valid = VARIABLE.fullmatch(name) and "\0" not in value
        require(valid, "env", f"{name!r} cannot be set as a variable", "use letters, digits and '_'")


def _check_rules(key: str, rules: Sequence[str | RuleSpec]) -> None:
    for index, rule in enumerate(rules):
        with checking(key, index):
            make_rule(rule)


def is_on(value: str | None) -> bool:
    return (value or "").strip().lower() in ("1", "true", "yes", "on")


class Gateway(Section, kw_only=True):
    """How to reach the model when the key is for a gateway. {url} stands for that."""

    # Below its URL.
    paths: list[str]
    env: dict[str, str] = {}
    files: Seeds = {}
    # By settings file in the personal folder, the keys that can name a gateway on the host. They may hold
    # {key} for the value of a top-level key.
    named_in: dict[str, list[str]] = {}
    # The variables that can name it.
    named_by: list[str] = []

    def __post_init__(self) -> None:
        _check_rules("paths", [RuleSpec(host="example.com", path=[each]) for each in self.paths])
        _check_variables(self.env)
        _check_paths("files", *self.files, settings=True)
        _check_paths("named_in", *self.named_in, settings=True)


class Access(Section, kw_only=True):
    """One way to reach a model."""

    model: list[str | RuleSpec] = []
    # What the agent's own tools need besides the model's API.
    allow: list[str | RuleSpec] = []
    env: dict[str, str] = {}
    files: Seeds = {}
    gateway: Gateway | None = None
    # The host's variables that choose this way. Nothing else does. Those that are on are copied.
    when: str | list[str] = []
    # A variable that rules it out.
    unless: str | None = None
    # Variables that would send this way's requests elsewhere, and that sbx cannot follow.
    refuses: list[str] = []
    # Variables that are copied from the host, each with its default. Rules can hold them, as {NAME}.
    from_host: dict[str, str] = {}
    # For one of those: another name for it, and variables that take its place for some models.
    synonyms: dict[str, str] = {}
    variants: dict[str, list[str]] = {}

    def __post_init__(self) -> None:
        _check_rules("model", filled_rules(self.model, dict.fromkeys(self.from_host, "x")))
        _check_rules("allow", self.allow)
        _check_variables(self.env | self.from_host)
        _check_paths("files", *self.files, settings=True)

    @property
    def switches(self) -> list[str]:
        return [self.when] if isinstance(self.when, str) else self.when

    def switched_on(self, values: Mapping[str, str]) -> dict[str, str]:
        return {each: "1" for each in self.switches if is_on(values.get(each))}


def filled_rules(rules: Sequence[str | RuleSpec], values: Mapping[str, str]) -> list[RuleSpec]:
    specs = [RuleSpec(host=each) if isinstance(each, str) else each for each in rules]
    return [replace(each, host=fill(each.host, values), path=fill(each.path, values)) for each in specs]


class Login(Access, kw_only=True):
    # The agent is signed in when this file holds this text, in any case.
    token_file: str
    token_marker: str = ""
    callback_port: int | None = None
    hint: str = ""
    # The command that only signs in. Without one, the agent itself is started.
    command: list[str] = []
    # Rules that only a sandbox which signs in needs.
    sign_in: list[str | RuleSpec] = []
    issuers: list[Issuer] = []
    # Whether the host may keep its tokens, for all sandboxes. The vendor's terms decide that.
    shared: bool = False
    # If not, how else one sign-in can serve them all.
    advice: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_rules("sign_in", self.sign_in)
        if self.shared:
            require(self.issuers, "shared", "a shared login needs its issuers", "add [[login.issuers]]")
        _check_paths("token_file", self.token_file, settings=self.shared)
        usable = self.callback_port is None or 1024 <= self.callback_port < 65536
        require(usable, "callback_port", f"{self.callback_port} cannot be listened on", "use 1024 to 65535")


class Provider(Section, kw_only=True):
    """Where the agent, on the host, learns whom to send code to. Variables may be written with '*'."""

    # Files with variables, below the personal folder unless they start with "/" or "~/". A settings file has
    # them in its table `env`. Each wins over those before it, and "shell" stands for the environment.
    order: list[str] = field(default_factory=lambda: ["shell"])
    # Such files in a project. A project may repeat the user's choice, but makes none.
    project_files: list[str] = []
    # Variables that choose a provider. One that the profile does not follow stops the run.
    variables: list[str] = []
    harmless: list[str] = []
    # By file in the personal or home folder and key, the values that need no gateway. Others stop the run.
    settings: dict[str, dict[str, list[str]]] = {}
    # The agent's flags that choose a set of settings. Their value stands for {profile} in `settings`.
    profile_flags: list[str] = []
    # The variable with further headers for the model's requests, as lines of "Name: value".
    headers: str | None = None

    def __post_init__(self) -> None:
        require("shell" in self.order, "order", "the environment has no place in it", 'add "shell"')
        _check_paths("project_files", *self.project_files)
        _check_paths("settings", *self.settings)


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
    # Whether it brings sbx's Node, or runs on the image's. By default it does if npm installs it.
    node: bool | None = None
    # Added after the command to try a new version, which must then exit with 0.
    check: list[str] = field(default_factory=lambda: ["--help"])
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
            valid = _PROGRAM.fullmatch(name)
            require(valid, "programs", f"{name!r} is not a command name", "leave out folders")
        _check_paths("programs", *self.programs.values())
        _check_rules("allow", self.allow)

    @property
    def has_node(self) -> bool:
        return bool(self.npm and not self.npm_native) if self.node is None else self.node


class Mcp(Section, kw_only=True):
    file: str
    table: str
    entry: dict[str, Any]

    def __post_init__(self) -> None:
        _check_paths("file", self.file, settings=True)


class Personal(Section, kw_only=True):
    """The allow list of what is copied from the user's own set-up of this agent."""

    folder: str
    # The variable that moves the folder on the host.
    variable: str | None = None
    copy: list[str] = []
    # By file, the keys to take from it. A dot leads into a table.
    settings: dict[str, list[str]] = {}

    def __post_init__(self) -> None:
        _check_paths("folder", self.folder)
        _check_paths("copy", *self.copy)
        _check_paths("settings", *self.settings, settings=True)


class Editor(Section, kw_only=True):
    """How to start its Agent Client Protocol server."""

    command: list[str]
    env: dict[str, str] = {}
    # An adapter, for an agent that does not speak the protocol itself. Its program is the command.
    install: Install | None = None

    def __post_init__(self) -> None:
        require(self.command and self.command[0], "command", "the command is empty", 'write it like ["name"]')
        _check_variables(self.env)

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
    # Added last, to begin with the prompt "{task}" and then wait for more.
    prompt_args: list[str] = []
    # Added before those, to continue the last conversation.
    continue_args: list[str] = []
    # A pattern below the home folder, for files that show that there is one. "{folder}" matches the
    # workspace's path, whatever stands for its punctuation. Without a pattern, `continue_args` always apply.
    conversations: str | None = None
    # Whether it turns on bracketed paste when it is ready for a prompt. With no `prompt_args`, the first
    # prompt is then pasted too.
    pastes: bool = False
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
        _check_rules("model", self.model)
        _check_variables(self.env | {each.replace("*", "_"): "" for each in self.from_host})
        _check_paths("files", *self.files, settings=True)
        _check_paths("instructions", *self.instructions)
        _check_paths("conversations", *filter(None, [self.conversations]))
        has_prompt = not self.prompt_args or any("{task}" in each for each in self.prompt_args)
        require(has_prompt, "prompt_args", "the prompt has no place in them", 'write ["--", "{task}"]')

    @property
    def converses(self) -> bool:
        return bool(self.prompt_args or self.pastes)

    @property
    def home_files(self) -> list[str]:
        """Paths that show where in the home folder it keeps its settings and its login."""
        ways = [*self.keys.values(), *filter(None, [self.login])]
        gateways = [each.gateway for each in ways if each.gateway]
        found = [*self.instructions, *self.files, *(path for each in ways for path in each.files)]
        found += [path for each in gateways for path in each.files]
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
    return parse_toml(guest_arch().fill(read_text(known[name])), Profile, known[name])


def needless_requests() -> set[str]:
    found = set()
    for name in sources():
        with contextlib.suppress(SbxError):
            found.update(load(name).needless)
    return found


def installable() -> dict[str, Profile]:
    """By the name of its layer: every agent, their adapters for editors, and the Dev Containers tool."""
    agents = {name: load(name) for name in sources()}
    editors = {name: each.acp for name, each in agents.items() if each.acp}
    adapters = {f"{name}-acp": each.adapter for name, each in editors.items() if each.adapter}
    return agents | adapters | {"devcontainer": devcontainer_tool()}


def devcontainer_tool() -> Profile:
    return read_toml(paths.shipped("profiles") / "devcontainer.toml", Profile)
