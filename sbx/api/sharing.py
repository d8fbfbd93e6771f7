"""Changing a sandbox's extra mounts and hidden files. A running sandbox is restarted, and keeps its disk."""

from collections.abc import Sequence

from sbx.api.routing import forwarded, local_only
from sbx.provision.spec import Spec
from sbx.state import store
from sbx.state.sandbox import Mount


@forwarded
def mounts(name: str | None) -> list[Mount]:
    return store.require(name).mounts


@forwarded
def hidden(name: str | None) -> list[str]:
    """The globs. Files that are named like secrets are hidden besides."""
    return store.require(name).hide


@local_only("Changing mounts or hidden files", "make a new sandbox with --hide, or use `sbx cp`")
def change(
    name: str | None,
    *,
    mount: Sequence[str] = (),
    unmount: Sequence[str] = (),
    hide: Sequence[str] = (),
    unhide: Sequence[str] = (),
    confirmed: bool = False,
) -> None:
    """Raises ConfirmationNeededError if the restart would end running programs."""
    from sbx.provision.reconcile import reconcile

    spec = Spec(
        mount=[*mount],
        unmount=[*unmount],
        hide=[*hide],
        unhide=[*unhide],
        reshare=True,
        may_interrupt=confirmed,
        start=False,
    )
    reconcile(store.require(name), spec)
