"""A sandbox that a client makes on this machine."""

from msgspec.structs import replace

from sbx import events
from sbx.provision.steps.base import Change, Step
from sbx.state import origin


class OriginStep(Step):
    def resolve(self, change: Change) -> None:
        """Settings files speak of the client's folders, ports and MCP servers, never of this machine's."""
        spec, source = change.spec, origin.of(change.sandbox.project)
        if source is None or spec.is_builder or not (change.new or spec.project_file is not None):
            return
        if spec.mount or spec.env_file:
            events.warn("mounts and env files stay on your machine, so this sandbox has none")
        change.spec = replace(spec, mount=[], env_file=[], mcp=[], publish=[])
        change.dropped = replace(change.dropped, mcp=[], publish=[])
        if change.new:
            change.spec.workspace = "none" if spec.workspace == "none" else "clone"
            change.sandbox.guest_path = source.path or None
