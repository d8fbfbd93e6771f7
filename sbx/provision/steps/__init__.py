"""The subjects that make up a sandbox, in the order in which `reconcile` takes them."""

from sbx.provision.steps.agents import AgentStep
from sbx.provision.steps.base import Step
from sbx.provision.steps.container import ContainerStep
from sbx.provision.steps.env_files import EnvFileStep
from sbx.provision.steps.hooks import HookStep
from sbx.provision.steps.include import IncludeStep
from sbx.provision.steps.machine import MachineStep
from sbx.provision.steps.mcp import McpStep
from sbx.provision.steps.origin import OriginStep
from sbx.provision.steps.policy import PolicyStep
from sbx.provision.steps.ports import PortStep
from sbx.provision.steps.project import ProjectStep
from sbx.provision.steps.secrets import SecretStep
from sbx.provision.steps.shares import ShareStep
from sbx.provision.steps.signing import SigningStep
from sbx.provision.steps.warm import WarmStep
from sbx.provision.steps.workspace import WorkspaceStep

STEPS: tuple[Step, ...] = (
    MachineStep(),
    ShareStep(),
    WorkspaceStep(),
    IncludeStep(),
    PolicyStep(),
    SecretStep(),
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
    # Last, since what a sandbox may start from depends on all the rest.
    WarmStep(),
)
