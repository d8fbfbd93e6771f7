"""What `sbx undo` can bring back, in a release with a journal and in one from before it."""

import importlib.util

if importlib.util.find_spec("sbx.workspace.journal"):
    from sbx.workspace.journal import kept

    def begin_turn(session, record):
        session.begin_turn("program")

else:
    from sbx.workspace.inventory import Inventory

    from sbx.config.settings import FileSettings
    from sbx.workspace.checkpoints import Store

    def kept(project):
        return (path.read_bytes() for path in Store(project).contents.glob("*"))

    def begin_turn(session, record):
        with (store := Store(record.project)).locked():
            store.add(Inventory(store, FileSettings(), 1 << 30).take())
