"""What Tab offers. typer keeps those that start with what was typed."""

import typer

from sbx import api


def sandboxes() -> list[str]:
    return api.sandboxes.names()


def snapshots(ctx: typer.Context) -> list[str]:
    return api.snapshots.labels(ctx.params.get("name"))


def secrets() -> list[str]:
    return api.secrets.names()


def secrets_and_services() -> list[str]:
    return api.secrets.names(with_known_services=True)


def servers() -> list[str]:
    return api.mcp_grants.server_names()


def presets() -> list[str]:
    return api.policy.preset_names()


def rules(ctx: typer.Context) -> list[str]:
    found = api.policy.stored_rules(ctx.params.get("name"), everywhere=bool(ctx.params.get("everywhere")))
    return sorted({word for rule in found for word in (rule.id, rule.target)})


def requests() -> list[str]:
    return [each.item.id for each in api.approvals.activity(timeout=1).requests]


def ports(ctx: typer.Context) -> list[str]:
    return [str(port.host_port) for port in api.ports.list_all(ctx.params.get("name"))]


def agents() -> list[str]:
    return api.agents.names()


def images() -> list[str]:
    return api.images.names()


def settings() -> list[str]:
    return api.settings.keys()


def man_pages() -> list[str]:
    return sorted(page.stem.removeprefix("sbx-") for page in api.installation.man_pages().glob("sbx-*.1"))
