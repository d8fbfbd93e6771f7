"""sbx approve"""

import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sbx.cli import output
from sbx.cli.common import Json, Name
from sbx.config.units import show_duration
from sbx.errors import NotRunningError, SbxError, UsageError
from sbx.state import store
from sbx.state.sandbox import Sandbox

if TYPE_CHECKING:
    from sbx.policy.approvals import Item

app = typer.Typer()

_ORDER = ("held", "unanswered", "denied")


def statuses(sandboxes: list[Sandbox], timeout: float = 5) -> list[dict[str, Any] | SbxError | None]:
    """What each supervisor says, or None where there is none. One that hangs delays no other."""
    from concurrent.futures import ThreadPoolExecutor

    import msgspec

    from sbx.control import client, messages

    def ask(sandbox: Sandbox) -> dict[str, Any] | SbxError | None:
        try:
            return dict(
                msgspec.to_builtins(client.send(sandbox, messages.GetPolicyStatus(), timeout=timeout))
            )
        except NotRunningError:
            return None
        except SbxError as error:
            return error
        except OSError:
            return SbxError(f'the supervisor of "{sandbox.name}" does not answer')

    with ThreadPoolExecutor(max_workers=max(len(sandboxes), 1)) as pool:
        return list(pool.map(ask, sandboxes))


def items_of(
    sandboxes: list[Sandbox], said: list[dict[str, Any] | SbxError | None]
) -> "list[tuple[Sandbox, Item]]":
    """What is held comes first, then the newest."""
    import msgspec

    from sbx.policy.approvals import Item

    found = [
        (sandbox, item)
        for sandbox, status in zip(sandboxes, said, strict=True)
        if isinstance(status, dict)
        for item in msgspec.convert(status["items"], list[Item])
    ]
    return sorted(found, key=lambda pair: (_ORDER.index(pair[1].state), -pair[1].time))


def answer(sandbox: Sandbox, item: "Item", how: Any) -> str:
    """Give the answer, and return what came of it."""
    from sbx.control import client, messages

    released = client.send(sandbox, messages.AnswerApproval(item.id, how), timeout=30) == "released"
    if how == "deny":
        return f"{'refused' if released else 'dismissed'}: {item.summary}"
    if how == "always":
        return f"added: {item.remedy}" if item.remedy else f"allowed from now on: {item.summary}"
    return f"approved once{'' if released else ', for when it is sent again'}: {item.summary}"


def _waiting_ids(incomplete: str) -> list[str]:
    sandboxes = store.sandboxes()
    return [
        item.id for _, item in items_of(sandboxes, statuses(sandboxes, 1)) if item.id.startswith(incomplete)
    ]


def described(sandbox: Sandbox, item: "Item") -> dict[str, Any]:
    import msgspec

    return msgspec.structs.asdict(item) | {
        "sandbox": sandbox.name,
        "remedy": item.remedy and str(item.remedy),
    }


def _list(items: "list[tuple[Sandbox, Item]]", as_json: bool) -> None:
    if as_json:
        output.as_json([described(*pair) for pair in items])
    elif not items:
        output.notice("Nothing is waiting, and nothing was refused lately.")
    else:
        output.table(
            ("ID", "SANDBOX", "STATE", "AGE", "COUNT", "REQUEST", "--always ADDS"),
            [
                (
                    i.id,
                    sandbox.name,
                    i.state,
                    show_duration(time.time() - i.time),
                    i.count,
                    i.summary,
                    i.remedy,
                )
                for sandbox, i in items
            ],
        )


@app.command(epilog="Example: sbx approve 3f9a1c --once")
def approve(
    wanted: Annotated[
        str | None,
        typer.Argument(metavar="[ID]", help="Without it, list what waits.", autocompletion=_waiting_ids),
    ] = None,
    once: Annotated[bool, typer.Option("--once", help="Let this one request through. The default.")] = False,
    always: Annotated[
        bool,
        typer.Option(
            "--always", help="Add the rule that allows it, or stop the rule that held it from asking."
        ),
    ] = False,
    deny: Annotated[bool, typer.Option("--deny", help="Refuse a held request, or dismiss a denial.")] = False,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """List held requests and recent denials, of all running sandboxes unless one is named, or answer one."""
    if once + always + deny > 1:
        raise UsageError("--once, --always and --deny exclude each other", "give one of them")
    if wanted is None and (once or always or deny):
        raise UsageError("say which request to answer", "`sbx approve` lists their ids")
    sandboxes = store.sandboxes() if name is None else [store.require(name)]
    said = statuses(sandboxes)
    for status in said:
        if isinstance(status, SbxError):
            output.warn(status.message)
    items = items_of(sandboxes, said)
    if wanted is None:
        _list(items, as_json)
        return
    matches = [(sandbox, item) for sandbox, item in items if item.id == wanted.lower()]
    if not matches:
        raise SbxError(f"nothing waits under the id {wanted!r}", "`sbx approve` lists what does")
    if len(matches) > 1:
        raise UsageError(f"two sandboxes have the id {wanted}", "pick one with --name")
    output.result(answer(*matches[0], "always" if always else "deny" if deny else "once"))
