"""The subjects that make up a sandbox, in the order in which `reconcile` takes them."""

from msgspec.structs import replace

from sbx.agents.step import AgentStep
from sbx.base import events
from sbx.environment.setups import WarmStep
from sbx.environment.step import ContainerStep, HookStep
from sbx.lifecycle.inheritance import InheritanceStep
from sbx.lifecycle.machine import MachineStep
from sbx.mcp.step import McpStep
from sbx.policy.step import PolicyStep
from sbx.ports.step import PortStep
from sbx.project.step import ProjectStep
from sbx.proxy.step import AuthorityStep
from sbx.sandbox import remotes
from sbx.sandbox.step import Change, Step
from sbx.secrets.step import EnvFileStep, SecretStep, SigningStep
from sbx.workspace.step import IncludeStep, ShareStep, WorkspaceStep


class OriginStep(Step):
    """For a sandbox that a client makes on this machine."""

    def resolve(self, change: Change) -> None:
        """Settings files speak of the client's folders, ports and MCP servers, never of this machine's."""
        spec, source = change.spec, remotes.origin_of(change.sandbox.project)
        if source is None or spec.is_builder or not (change.new or spec.project_file is not None):
            return
        if spec.mount or spec.env_file:
            events.warn("mounts and env files stay on your machine, so this sandbox has none")
        change.spec = replace(spec, mount=[], env_file=[], mcp=[], publish=[])
        change.dropped = replace(change.dropped, mcp=[], publish=[])
        if change.new:
            change.spec.workspace = "none" if spec.workspace == "none" else "clone"
            change.sandbox.guest_path = source.path or None


STEPS: tuple[Step, ...] = (
    MachineStep(),
    ShareStep(),
    WorkspaceStep(),
    IncludeStep(),
    PolicyStep(),
    SecretStep(),
    AuthorityStep(),
    SigningStep(),
    McpStep(),
    AgentStep(),
    EnvFileStep(),
    PortStep(),
    ContainerStep(),
    HookStep(),
    # After those, since it records that they have followed the file.
    ProjectStep(),
    OriginStep(),
    InheritanceStep(),
    # Last, since what a sandbox may start from depends on all the rest.
    WarmStep(),
)
