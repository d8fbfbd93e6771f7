"""Bringing the user's defaults and a trusted sbx.toml to a sandbox."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from sbx.cli import output
from sbx.cli.setup.step import Plan, Step
from sbx.config.defaults import Defaults, layered
from sbx.config.options import Options
from sbx.errors import SbxError
from sbx.state.files import Document
from sbx.state.sandbox import Sandbox

if TYPE_CHECKING:
    from sbx.project.file import ProjectFile


class Layered(Defaults, kw_only=True):
    """Options that come from `with_defaults`."""

    project_text: str = ""


class Applied(Document):
    """The sbx.toml that a sandbox follows, kept so that a later `sbx trust` can take its grants back."""

    text: str = ""

    @staticmethod
    def path(sandbox: Sandbox) -> Path:
        return sandbox.folder / "project.json"


def with_defaults(flags: Options, root: Path) -> Options:
    """The options of a new sandbox: flags, over a trusted sbx.toml, over the user's settings."""
    from sbx.config.settings import load_settings
    from sbx.project import file, trust

    user = load_settings().defaults()
    user.mount = [file.resolved_mount(each, root) for each in user.mount]
    trusted = trust.load(root) or trust.Trusted()
    trust.check_mounts(root, trusted)
    _caution(root)
    project = trusted.contents(root)
    project.allow = []  # they are stored under a source of their own
    for defaults in (user, project):
        defaults.publish = [text for text in defaults.publish if _is_free(text, flags)]
    options = layered(Layered, user, project, flags)
    options.project_text = trusted.text
    return options


def _is_free(text: str, flags: Options) -> bool:
    """A second sandbox of one project cannot have the file's ports too, and must still be possible."""
    from sbx.state import listeners
    from sbx.state.ports import parse_port

    port = parse_port(text)
    if any(each.guest_port == port.guest_port for each in map(parse_port, flags.publish)):
        return False
    try:
        for each in listeners.bind(port):
            each.close()
    except SbxError as error:
        output.warn(f"port {port.guest_port} is not published: {error.message}; {error.hint}")
        return False
    return True


def _caution(root: Path) -> None:
    from sbx.project import trust

    if caution := trust.warning(root):
        output.warn(caution)


def set_project_rules(sandbox: Sandbox, project: "ProjectFile") -> None:
    from sbx.cli.setup.policy import set_rules

    set_rules(sandbox, "project", [*project.allow, *project.rule], project.deny)


class ProjectStep(Step):
    def check(self, plan: Plan) -> None:
        if not plan.new and Applied.path(plan.sandbox).exists():
            _caution(Path(plan.sandbox.project))

    def apply(self, plan: Plan) -> None:
        if plan.new and isinstance(plan.options, Layered):
            from sbx.project import file

            set_project_rules(plan.sandbox, file.parse(plan.options.project_text, Path(plan.sandbox.project)))
            Applied(text=plan.options.project_text).save(Applied.path(plan.sandbox))

    def fork(self, parent: Sandbox, child: Sandbox, inherit_grants: bool) -> None:
        if Applied.path(parent).exists():
            Applied.load(Applied.path(parent)).save(Applied.path(child))

    def describe(self, sandbox: Sandbox) -> dict[str, Any]:
        follows = Applied.load_or_new(Applied.path(sandbox)).text
        return {"project_file": f"{sandbox.project}/sbx.toml" if follows else None}
