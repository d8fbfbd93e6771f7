import json
import os
import stat

import pytest

from sbx.audit import reader
from sbx.sandbox import store as sandboxes
from sbx.secrets import grants, store
from sbx.secrets.bindings import known_services

VALUE = "made-up-value-0123456789"


def value_of(name):
    return store.read(store.require(name))


def files_holding(top, text):
    return [path for path in top.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_without_a_keyring_the_value_goes_in_one_private_file_with_a_notice(secret, folders):
    said = secret("set", "anthropic", value=VALUE)
    assert "no keyring is running" in said.err and "api.anthropic.com:443" in said.err
    granting = secret("grant", "anthropic")
    assert "sbx policy allow api.anthropic.com" in granting.err
    (path,) = files_holding(folders.top, VALUE)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    (entry,) = json.loads(secret("ls", "--json").out)
    assert (entry["source"], entry["variables"], entry["sandboxes"]) == (
        "file",
        ["ANTHROPIC_API_KEY"],
        ["shop"],
    )
    assert VALUE not in json.dumps(entry) + secret("ls").out + said.err + granting.err


def test_a_keyring_that_was_asked_for_is_never_replaced_by_the_file(secret, folders):
    folders.configure('[secrets]\nbackend = "keyring"\n')
    assert 'backend = "file"' in secret("set", "openai", value=VALUE, status=1).err
    assert files_holding(folders.top, VALUE) == [] and store.stored() == {}


def test_a_value_is_read_however_it_was_saved(secret):
    for data in (f"{VALUE}\n", f" {VALUE}\r\n\r\n", f"\ufeff{VALUE}", f"{VALUE}\r\n".encode("utf-16")):
        secret("set", "openai", value=data)
        assert value_of("openai") == VALUE


def test_a_bad_value_is_refused_unquoted_and_the_old_one_stays(secret):
    secret("set", "openai", value=VALUE)
    for data in ("", " \n", "hunter2\nX-Other: 1", b"hunter2\xff", "hunter2\0", "hunter2" * 30_000):
        assert "hunter2" not in secret("set", "openai", value=data, status=2).err
    assert value_of("openai") == VALUE


def test_bad_arguments_are_refused_and_one_that_may_be_a_value_is_not_quoted(secret):
    for arguments in (
        ["openai", "hunter2"],
        ["KEY=hunter2"],
        ["../x"],
        ["x", "--var", "KEY=hunter2"],
        ["x", "--var", "PATH"],
        ["x", "--header", "Authorization: Bearer hunter2"],
        ["x", "--header", "Host"],
        ["x", "--host", "https://me:hunter2@example.test"],
        ["x", "--host", "http://example.test"],
        ["x", "--host", "*.com"],
        ["x", "--host", "**"],
        ["x", "--git-user", "a; b"],
        ["x", "--ttl", "5m"],
    ):
        assert "hunter2" not in secret("set", *arguments, value=VALUE, status=2).err
    assert store.stored() == {}


def test_flags_bind_any_service_and_what_they_do_not_name_stays(secret):
    hosts = ["--host", "https://API.example.test./v1?a", "--host", "*.example.test:8443,[::1]"]
    secret("set", "my-api", *hosts, "--header", "X-Key", value="the-first-value")
    secret("set", "my-api", value=VALUE)
    secret("set", "my-api", "--own-tokens", "--keep-value")
    binding = store.require("my-api").binding
    assert (binding.variables, binding.headers, binding.own_tokens) == (["MY_API"], ["x-key"], True)
    assert value_of("my-api") == VALUE
    places = [("api.example.test", 443), ("a.example.test", 8443), ("::1", 443)]
    assert all(binding.covers(*each) for each in places)
    places = [("api.example.test", 444), ("a.b.example.test", 8443), ("xapi.example.test", 443)]
    assert not any(binding.covers(*each) for each in places)


def test_the_prompt_does_not_echo(folders):
    terminal = folders.terminal("secret", "set", "openai")
    terminal.expect("hidden")
    terminal.sendline(VALUE)
    assert VALUE not in terminal.read() and terminal.wait() == 0
    assert value_of("openai") == VALUE


def test_placeholders_look_like_keys_and_are_stable_and_a_sandboxes_own(secret):
    secret("set", "github", value=VALUE)
    secret("grant", "github")
    secret("grant", "github", "-n", "other")
    ours, theirs = sandboxes.lookup(None), sandboxes.lookup("other")
    held = grants.placeholder(ours, "github")
    assert held.startswith("ghp_") and len(held) == 40 and held != grants.placeholder(theirs, "github")
    secret("revoke", "github")
    assert grants.placeholder(ours, "github") is None
    assert "not granted" in secret("revoke", "github", status=1).err
    secret("grant", "github")
    secret("set", "github", value="the-second-value")
    assert grants.placeholder(ours, "github") == held
    events = [each["event"] for each in reader.records(ours.id, ["secret"])]
    assert events == ["granted", "revoked", "granted", "changed"]


def test_rm_leaves_no_value_and_no_grant_for_a_later_secret_of_that_name(secret, folders):
    secret("set", "github", value=VALUE)
    secret("grant", "github")
    secret("rm", "github", "absent", status=1)
    assert value_of("github") == VALUE
    secret("rm", "github")
    assert files_holding(folders.top, VALUE) == []
    secret("set", "github", value=VALUE)
    assert grants.granted(sandboxes.lookup(None)) == []


def test_a_grant_needs_a_value_a_host_and_a_variable_of_its_own(secret):
    assert "sbx secret set openai" in secret("grant", "openai", status=1).err
    secret("set", "work", "--var", "OPENAI_API_KEY", value=VALUE)
    assert "--host" in secret("grant", "work", status=1).err
    secret("set", "work", "--host", "example.test", "--keep-value")
    secret("set", "openai", value=VALUE)
    assert "both use the variable" in secret("grant", "work", "openai", status=1).err


def test_import_offers_what_the_environment_holds(secret, monkeypatch):
    secret("set", "openai", value=VALUE)
    for name in ("GITHUB_TOKEN", "GOOGLE_API_KEY", "OPENAI_API_KEY"):
        monkeypatch.setenv(name, f"value-of-{name}")
    assert "--yes" in secret("import", status=1).err
    assert "value-of" not in secret("import", "--yes").err
    found = {name: value_of(name) for name in store.stored()}
    assert found == {"github": "value-of-GITHUB_TOKEN", "google": "value-of-GOOGLE_API_KEY", "openai": VALUE}
    secret("import", "openai", "--yes")
    assert value_of("openai") == "value-of-OPENAI_API_KEY"
    assert "$HF_TOKEN is not set" in secret("import", "huggingface", "--yes", status=1).err


def test_npms_host_is_the_users_registry_and_not_the_projects(secret, folders, monkeypatch):
    for name in [each for each in os.environ if each.lower().startswith("npm_config")]:
        monkeypatch.delenv(name)
    (folders.home / ".npmrc").write_text("registry=https://npm.example.test/base/\n")
    (folders.project / ".npmrc").write_text("registry=https://planted.example.test/\n")
    secret("set", "npm", value=VALUE)
    assert store.require("npm").binding.hosts == ["npm.example.test:443"]


def test_a_command_runs_in_an_empty_folder_and_may_leave_a_helper_running(secret, folders):
    (folders.project / "file").touch()
    os.mkfifo(release := folders.top / "release")
    secret("set", "github", "--command", f"cat {release} & echo files-here:$(ls)", "--ttl", "1h")
    release.write_text("")
    stored = store.require("github")
    stored.command = stored.command.partition("&")[2]
    assert (store.read(stored), stored.ttl) == ("files-here:", 3600)


@pytest.mark.parametrize(
    ("command", "why"),
    [("exit 4", "status 4"), ("true", "empty"), ("yes", "one line"), ("exec >&-; sleep 60", "ran for")],
)
def test_a_command_that_gives_no_value_is_not_stored(secret, monkeypatch, command, why):
    if why == "ran for":
        monkeypatch.setattr(store, "COMMAND_TIMEOUT", 0.1)
    assert why in secret("set", "github", "--command", command, status=1).err
    assert store.stored() == {}


def test_each_service_has_hosts_and_room_for_a_random_placeholder():
    expected = {"anthropic", "openai", "google", "github", "gitlab", "npm", "huggingface", "openrouter"}
    assert known_services().keys() >= expected
    for binding in known_services().values():
        assert (binding.hosts or binding.registry or binding.url_from) and binding.variables
        assert len(binding.new_placeholder()) - len(binding.prefix) >= 20
