"""All the steps, in the order in which they run."""

from sbx.cli.setup.agents import AgentStep
from sbx.cli.setup.hooks import HookStep
from sbx.cli.setup.mcp import McpStep
from sbx.cli.setup.policy import PolicyStep
from sbx.cli.setup.ports import PortStep
from sbx.cli.setup.project import ProjectStep
from sbx.cli.setup.secrets import SecretStep
from sbx.cli.setup.step import Step
from sbx.cli.setup.workspace import WorkspaceStep

STEPS: tuple[Step, ...] = (
    ProjectStep(),
    WorkspaceStep(),
    PolicyStep(),
    SecretStep(),
    McpStep(),
    AgentStep(),
    PortStep(),
    HookStep(),
)
