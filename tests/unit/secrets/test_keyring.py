"""Against GNOME's Secret Service, on a bus of the test's own."""

import contextlib
import subprocess

import keyring
import pytest
import secretstorage
from keyring.backends import SecretService

from sbx.base.errors import SbxError
from sbx.secrets import store
from tests.support.cli import wait_for

VALUE = "made-up-value-0123456789"
BUS = """<busconfig><type>session</type><listen>unix:path={path}</listen>
<policy context="default"><allow send_destination="*"/><allow receive_sender="*"/><allow own="*"/></policy>
</busconfig>"""


@pytest.fixture
def collection(folders, monkeypatch):
    top = folders.top
    (top / "bus.conf").write_text(BUS.format(path=top / "bus"))
    monkeypatch.setenv("DBUS_SESSION_BUS_ADDRESS", f"unix:path={top / 'bus'}")
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(top))
    monkeypatch.delenv("PYTHON_KEYRING_BACKEND")
    with contextlib.ExitStack() as stack:

        def start(*command, **how):
            child = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, **how))
            stack.callback(child.kill)
            return child

        start("dbus-daemon", f"--config-file={top / 'bus.conf'}", "--print-address").stdout.readline()
        options = ("--foreground", "--unlock", "--components=secrets")
        daemon = start("gnome-keyring-daemon", *options, stdin=subprocess.PIPE)
        daemon.stdin.write(b"password")
        daemon.stdin.close()
        bus = stack.enter_context(contextlib.closing(secretstorage.dbus_init()))

        def default():
            with contextlib.suppress(secretstorage.SecretStorageException):
                return secretstorage.Collection(bus)

        yield wait_for(default, every=0.05)


def test_values_live_in_the_keyring_and_a_locked_one_fails_at_once(collection, secret, folders):
    assert "no keyring" not in secret("set", "openai", value="the-first-value").err
    secret("set", "openai", value=VALUE)
    assert isinstance(keyring.get_keyring(), SecretService.Keyring)
    assert [item.get_secret().decode() for item in collection.get_all_items()] == [VALUE]
    assert store.read(store.require("openai")) == VALUE
    assert not any(VALUE.encode() in path.read_bytes() for path in folders.top.rglob("*") if path.is_file())
    secret("rm", "openai")
    assert list(collection.get_all_items()) == []

    secret("set", "openai", value=VALUE)
    collection.lock()
    assert "the keyring is locked" in secret("set", "github", value=VALUE, status=1).err
    with pytest.raises(SbxError, match="locked"):
        store.read(store.require("openai"))
    assert "out of use" in secret("rm", "openai", status=1).err
    assert store.stored() == {}
