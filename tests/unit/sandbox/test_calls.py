import inspect
import json
import subprocess
import sys
from unittest.mock import Mock

import pytest

from sbx.audit.log import AuditLog
from sbx.base.errors import NotRunningError, SbxError
from sbx.config.settings import Settings
from sbx.sandbox import wire
from sbx.sandbox.client import SUPERVISOR_CALLS, on_supervisor
from sbx.sandbox.sessions import ExecSpec
from sbx.supervisor.calls import Supervisor
from sbx.vm.service import Context
from tests.support.cli import REPOSITORY
from tests.support.inline import stopped_sandbox


def test_every_call_is_answered_by_a_method_that_takes_its_arguments(folders):
    sandbox = stopped_sandbox()
    with AuditLog(sandbox.id, sandbox.name) as audit:
        methods = Supervisor(Context(sandbox, Settings(), audit), Mock()).methods
    assert methods.keys() == SUPERVISOR_CALLS.keys()
    for name, method in methods.items():
        declared, answering = map(inspect.signature, (SUPERVISOR_CALLS[name].function, method))
        taken = [each for each in answering.parameters.values() if each.name not in ("caller", "notice")]
        taken = [each for each in taken if each.default is each.empty]
        _, *sent = declared.parameters.values()
        assert [each.annotation for each in taken] == [each.annotation for each in sent], name
        if "caller" not in answering.parameters:  # which may reply early, and then stream
            assert answering.return_annotation == declared.return_annotation, name


def test_a_name_cannot_be_declared_twice():
    with pytest.raises(RuntimeError, match="stop is declared twice"):
        on_supervisor("stop")(lambda sandbox: None)


@pytest.mark.parametrize("name", SUPERVISOR_CALLS)
def test_every_result_is_checked(name):
    with pytest.raises(SbxError, match="cannot be read"):
        SUPERVISOR_CALLS[name].result(b"1.5")


def test_a_released_supervisor_reads_the_request_and_is_understood_when_it_leaves():
    sent = json.loads(wire.encode(SUPERVISOR_CALLS["stop"].request(True)))
    assert sent == {"protocol": wire.PROTOCOL, "op": "stop", "args": {"force": True}}
    for code in ({}, {"code": "not_running"}):
        said = json.dumps({"message": "no", "hint": "sbx start", "leaving": True} | code).encode()
        assert type(wire.decode(said, SbxError)) is NotRunningError


def test_a_new_field_of_exec_comes_with_a_new_protocol():
    """A supervisor that runs through an upgrade refuses a field that it lacks, and so every command."""
    assert (wire.PROTOCOL, len(ExecSpec.__struct_fields__)) == (9, 12)


def test_the_client_imports_neither_asyncio_nor_the_supervisor():
    script = "import sys, sbx.sandbox.sessions; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=REPOSITORY, text=True).split()
    assert not {"asyncio", "libvirt", "sbx.supervisor", "sbx.policy"} & set(loaded)
