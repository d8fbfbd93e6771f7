"""The two ends of the engine, as the bodies of child processes."""

import os
import runpy
import sys
import traceback

import sbx.tree.serving  # noqa: F401  (so that no child imports what it needs)
from sbx.config.settings import FileSettings
from sbx.tree.wire import Wire
from sbx.workspace.sync.session import Session


def guest_end(folder, link, home):
    os.dup2(link, 0)
    os.close(link)
    os.environ["HOME"] = str(home)
    del sys.modules["sbx.tree.serving"]
    sys.argv = ["serving", str(folder), str(os.geteuid())]
    runpy.run_module("sbx.tree.serving", run_name="__main__")


def host_end(record, link, orders, after_crash):
    """It answers each order with None, or ends with a traceback. Rounds begin after the first order."""
    session = Session(record, Wire(link), lambda conflict: None)
    try:
        session.open(FileSettings(), after_crash)
        while (order := orders.recv()) != "close":
            if order == "turn":
                session.begin_turn("program")
            else:
                session.flush(save=order == "save")
            orders.send(None)
            while not orders.poll(0.02):
                session.step()
        session.close()
        orders.send(None)
    except Exception:
        said = traceback.format_exc()
        session.close()
        orders.send(said)
