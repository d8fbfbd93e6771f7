"""Showing and answering a guest's change to a file that the host runs unasked. The sandbox need not run."""

import contextlib
import difflib
import io
import time

from sbx.audit.log import note
from sbx.base.errors import NotFoundError, SbxError
from sbx.base.text import one_line
from sbx.sandbox import store
from sbx.sandbox.record import SandboxRecord
from sbx.tree import versions
from sbx.tree.reading import Reader
from sbx.tree.versions import HeldError, Item
from sbx.workspace import access, discovery
from sbx.workspace.checkpoints import Store
from sbx.workspace.journal import Turn
from sbx.workspace.sync import support
from sbx.workspace.sync.record import HeldChange, SyncState
from sbx.workspace.writer import open_writer


def _find(sandbox: SandboxRecord, wanted: str) -> tuple[HeldChange, Item]:
    state = SyncState.of(sandbox)
    if not discovery.is_same(sandbox, state.identity, discovery.identity_at(sandbox.project)):
        raise support.replaced(sandbox)
    for change in state.held:
        with contextlib.suppress(FileNotFoundError):
            if change.id == wanted:
                content = io.BytesIO(change.content(sandbox).read_bytes())
                return change, Item(change.path, change.new, content, time.time_ns())
    raise NotFoundError(f"nothing waits under the id {wanted!r} any more", "`sbx approve` lists what does")


def patch(sandbox: SandboxRecord, wanted: str) -> str:
    change, new = _find(sandbox, wanted)
    with contextlib.closing(Reader(sandbox.project, str(sandbox.folder))) as folder:
        old = folder.read(change.path)
    titles = [f"{one_line(change.path)} ({_kind(each.version)})" for each in (old, new)]
    before, after = (list(io.StringIO(each.data().decode(errors="backslashreplace"))) for each in (old, new))
    lines = [f"--- {titles[0]}\n", f"+++ {titles[1]}\n", *list(difflib.unified_diff(before, after))[2:]]
    return "".join(line if line[-1] == "\n" else f"{line}\n\\ No newline at end of file\n" for line in lines)


def _kind(version: str) -> str:
    if versions.is_file(version):
        return f"mode {version[:3]}"
    return "a link" if versions.is_link(version) else "a folder" if version else "nothing"


def deny_deletions(project: str, start: float, end: float) -> None:
    """Those asked for between two times. After an undo, the guest should have all its files back."""
    for sandbox in store.scan()[0]:
        if sandbox.project == project and sandbox.workspace == "sync" and not sandbox.host:
            for change in SyncState.of(sandbox).held:
                if not change.new and start <= change.time < end:
                    with contextlib.suppress(OSError):
                        change.refusal(sandbox).touch()


def answer(sandbox: SandboxRecord, wanted: str, approved: bool) -> None:
    change, item = _find(sandbox, wanted)
    if approved:
        turn = Turn(cause="approve", program="sbx approve", sandbox=sandbox.name, sandbox_id=sandbox.id)
        with Store(sandbox.project).locked(), open_writer(sandbox.project, turn) as writer:
            try:
                writer.write(item, change.old)
            except (HeldError, OSError) as error:
                why = versions.held(error)[1:]
                raise SbxError(f"cannot {change}: {why}", "`sbx approve` lists what waits now") from None
        change.content(sandbox).unlink(missing_ok=True)
    else:
        change.refusal(sandbox).touch()
    event = "once" if approved else "deny"
    note(sandbox, "approval", id=change.id, event=event, digest=change.new, summary=str(change))
    access.flush(sandbox)
