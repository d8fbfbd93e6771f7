"""sbx approve"""

from typing import Annotated, Any

import typer

from sbx import api
from sbx.api.approvals import How, Pending
from sbx.cli import names, output
from sbx.cli.flags import Json, Name

app = typer.Typer()

HEADINGS = ("ID", "SANDBOX", "STATE", "AGE", "COUNT", "REQUEST")
NOTHING = "Nothing is waiting, and nothing was refused lately."


def answer(request: Pending, how: How) -> str:
    """Give the answer, and return what came of it."""
    released, item = api.approvals.answer(request, how), request.item
    if how == "deny":
        return f"{'refused' if released else 'dismissed'}: {item.summary}"
    if item.kind == api.approvals.FILE:
        return f"approved: {item.summary}"
    if how == "always":
        return f"added: {item.remedy}" if item.remedy else f"allowed from now on: {item.summary}"
    return f"approved once{'' if released else ', for when it is sent again'}: {item.summary}"


def described(request: Pending) -> dict[str, Any]:
    remedy = request.item.remedy
    return output.fields(request.item) | {"sandbox": request.sandbox, "remedy": remedy and str(remedy)}


def cells(request: Pending) -> tuple[object, ...]:
    item = request.item
    return item.id, request.sandbox, item.state, output.age(item.time), item.count, item.summary


def _list(requests: list[Pending], as_json: bool) -> None:
    if as_json:
        output.as_json(list(map(described, requests)))
    elif requests:
        output.table((*HEADINGS, "--always ADDS"), [(*cells(each), each.item.remedy) for each in requests])
    else:
        output.notice(NOTHING)


@app.command(epilog="Example: sbx approve 3f9a1c --once")
def approve(
    wanted: Annotated[
        str | None,
        typer.Argument(metavar="ID", help="The request to answer.", autocompletion=names.requests),
    ] = None,
    once: Annotated[bool, typer.Option("--once", help="Let this one request through. The default.")] = False,
    always: Annotated[
        bool,
        typer.Option("--always", help="Allow requests like this one from now on, without asking."),
    ] = False,
    deny: Annotated[bool, typer.Option("--deny", help="Refuse the request, or dismiss the denial.")] = False,
    show: Annotated[
        bool, typer.Option("--show", help="For a change to a file: show its diff, and do not answer.")
    ] = False,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """List the requests that wait for approval, or answer one.

    The list also has recent denials. It covers all sandboxes, unless you name one.
    """
    if once + always + deny + show > 1:
        raise api.UsageError("--once, --always, --deny and --show exclude each other", "give one of them")
    if wanted is None and (once or always or deny or show):
        raise api.UsageError("say which request to answer", "`sbx approve` lists their ids")
    found = api.approvals.activity(name)
    for each in found.sandboxes:
        if each.state == "no answer":
            output.warn(each.problem)
    if wanted is None:
        _list(found.requests, as_json)
        return
    matches = [each for each in found.requests if each.item.id == wanted.lower()]
    if not matches:
        raise api.NotFoundError(f"no request has the id {wanted!r}", "`sbx approve` lists the requests")
    if len(matches) > 1:
        raise api.UsageError(f"several sandboxes have a request with the id {wanted}", "pick one with --name")
    if show:
        from sbx.cli.work import show_patch

        show_patch(line.encode() for line in api.approvals.patch(matches[0]).splitlines(keepends=True))
        output.notice(
            f"`sbx approve {wanted}` makes this change. With --deny, the sandbox gets your version back."
        )
        return
    output.result(answer(matches[0], "always" if always else "deny" if deny else "once"))
