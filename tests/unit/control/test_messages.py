import json
import subprocess
import sys

import msgspec
import pytest

from sbx.control import messages
from sbx.errors import NotRunningError, SbxError
from tests.support.cli import REPOSITORY


def test_the_operations_and_arguments_are_those_of_protocol_6():
    found = {op: " ".join(sorted(kind.__struct_fields__)) for op, kind in messages.REQUESTS.items()}
    plain = "start adopt suspend reload seal-disk sessions agent_logins start-hooks policy.status ports"
    assert messages.PROTOCOL == 6
    assert found == dict.fromkeys(plain.split(), "") | {
        "dial": "port",
        "keep": "id",
        "mcp.accept": "",
        "mcp.ask": "action may_be_always summary",
        "mcp.mark": "server",
        "stop": "flush force",
        "signal": "grace id number",
        "output": "id start wait",
        "snapshot": "label",
        "snapshot-rm": "label purge",
        "snapshot-rm-undo": "label",
        "go-back": "label",
        "seed": "children label share_memory",
        "send-action": "digest",
        "exec": "argv cwd detach env fallback_cwd inside is_run label size timeout user",
        "save-set-up": "folder",
        "replace-state": "folder generation",
        "attach": "id size",
        "agent_ready": "agent briefing personal",
        "policy.answer": "how id",
        "secrets.offer": "values",
        "sign-in.begin": "agent for_host",
        "sign-in.finish": "agent",
        "workspace_check": "at_rest rescan",
    }


@pytest.mark.parametrize("kind", messages.REQUESTS.values())
def test_every_reply_type_is_checked(kind):
    with pytest.raises(msgspec.ValidationError):
        messages.decode(b"1.5", kind.reply_type())


@pytest.mark.parametrize(("leaving", "kind"), [(True, NotRunningError), (False, SbxError)])
def test_errors_cross_to_and_from_a_version_without_codes(leaving, kind):
    old = {"message": "no", "hint": "try", "leaving": leaving}
    error = messages.decode_error(json.dumps(old).encode())
    assert type(error) is kind
    assert json.loads(messages.encode_error(error)) == old | {"code": kind.code}


def test_the_client_imports_neither_asyncio_nor_the_supervisor():
    script = "import sys, sbx.control.sessions; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=REPOSITORY, text=True).split()
    assert not {"asyncio", "libvirt", "sbx.supervisor", "sbx.policy"} & set(loaded)
