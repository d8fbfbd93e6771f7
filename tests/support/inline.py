"""The CLI inside the test's own process, which costs a tenth of starting it. Use it with `folders`."""

import contextlib
import io
import json
import time
from typing import NamedTuple

from sbx.cli.main import dispatch
from sbx.sandbox import store
from sbx.sandbox.step import Change, Spec


class Done(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def cli(*args, status=0):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        done = Done(dispatch([str(each) for each in args]), out.getvalue(), err.getvalue())
    assert status in (None, done.status), f"sbx {args}: {done}"
    return done


def change_of(sandbox, new=True, agent=None, **spec):
    """What `reconcile` hands to each step."""
    return Change(sandbox=sandbox, spec=Spec(**spec), new=new, agent=agent, builder=None)


def stopped_sandbox(name=None, **fields):
    """The record of a sandbox that has no VM."""
    sandbox = store.reserve(name)
    for key, value in ({"created": time.time(), "workspace": "none"} | fields).items():
        setattr(sandbox, key, value)
    sandbox.store()
    return sandbox
