"""Names for tab completion. Each imports its subject only when Tab is pressed."""


def secrets(incomplete: str) -> list[str]:
    from sbx.secrets.store import stored

    return list(stored())


def servers(incomplete: str) -> list[str]:
    from sbx.mcp.servers import load_servers

    return list(load_servers())


def presets(incomplete: str) -> list[str]:
    from sbx.policy.presets import available

    return list(available())


def agents(incomplete: str) -> list[str]:
    from sbx.agents.profile import sources

    return list(sources())


def images(incomplete: str) -> list[str]:
    from sbx.image import store

    links = store.name_link(store.DEFAULT).parent.glob("[!.]*")
    return [store.DEFAULT, *sorted(link.name for link in links)]
