"""The tables of a profile that say how its agent reaches a model."""

from collections.abc import Mapping, Sequence

from msgspec import field
from msgspec.structs import replace

from sbx.agents.profile_checks import Seeds, check_paths, check_rules, check_variables
from sbx.agents.settings_file import fill
from sbx.config.reader import Section, require
from sbx.policy.rules import RuleSpec
from sbx.secrets.logins import Issuer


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
        check_rules("paths", [RuleSpec(host="example.com", path=[each]) for each in self.paths])
        check_variables(self.env)
        check_paths("files", *self.files, settings=True)
        check_paths("named_in", *self.named_in, settings=True)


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
        check_rules("model", filled_rules(self.model, dict.fromkeys(self.from_host, "x")))
        check_rules("allow", self.allow)
        check_variables(self.env | self.from_host)
        check_paths("files", *self.files, settings=True)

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
        check_rules("sign_in", self.sign_in)
        if self.shared:
            require(self.issuers, "shared", "a shared login needs its issuers", "add [[login.issuers]]")
            check_paths("token_file", self.token_file, settings=True)
        check_paths("token_file", self.token_file)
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
        check_paths("project_files", *self.project_files)
        check_paths("settings", *self.settings)
