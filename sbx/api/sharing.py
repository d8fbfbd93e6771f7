"""Changing a sandbox's extra mounts, hidden files and included files."""

from collections.abc import Sequence

from sbx.control.routing import forwarded, local_only
from sbx.provision.spec import Spec
from sbx.state import store
from sbx.state.sandbox import Mount


@forwarded("sharing.mounts")
def mounts(name: str | None) -> list[Mount]:
    return store.require(name).mounts


@forwarded("sharing.hidden")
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
    """A running sandbox is restarted. Raises ConfirmationNeededError if that would end programs."""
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


@forwarded("sharing.included")
def included(name: str | None) -> list[str]:
    """The globs of the git-ignored paths that are synced."""
    from sbx.provision.steps.include import require_sync

    require_sync(sandbox := store.require(name))
    return sandbox.include


@local_only("Including ignored files", "the workspace there is a clone; use `sbx cp`")
def change_included(name: str | None, *, add: Sequence[str] = (), remove: Sequence[str] = ()) -> None:
    """In a running sandbox the files have crossed when this returns, and in others at the next start."""
    from sbx.provision.reconcile import reconcile

    reconcile(store.require(name), Spec(include=[*add], uninclude=[*remove], start=False))
