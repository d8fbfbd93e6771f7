import pytest
from msgspec.structs import replace

from sbx.base.errors import SbxError
from sbx.base.process import Completed
from sbx.environment import step as environment_step
from sbx.sandbox import store
from sbx.sandbox.setup import Container, Report, Source
from tests.support.inline import change_of

SOURCE = Source("devcontainer", ".devcontainer.json")


@pytest.fixture
def sandbox(folders):
    (folders.project / ".env").write_text("A=1\n")
    (folders.project / "my vars").write_text("A=1\n")
    made = replace(store.reserve(None), project=str(folders.project), workspace="sync")
    Container(source=SOURCE).store(made)
    return made


@pytest.fixture
def fail(sandbox, monkeypatch):
    def fail(said, **changes):
        stderr = f"{said.format(top=sandbox.project)}\nCommand failed\n".encode()
        monkeypatch.setattr(environment_step, "run_in_guest", lambda *_, **__: Completed(1, b"", stderr))
        with pytest.raises(SbxError) as raised:
            environment_step.build(replace(sandbox, **changes), None)
        return raised.value

    return fail


@pytest.mark.parametrize(
    "said",
    [
        "docker: open .env: no such file or directory.",
        "docker: --env-file: open {top}/.devcontainer/../.env: no such file or directory",
        "env file {top}/.env not found: stat {top}/.env: no such file or directory",
        "Failed to load {top}/.env: open {top}/.env: no such file or directory",
    ],
)
def test_a_build_that_lacks_an_env_file_names_the_flag(fail, said):
    assert fail(said).hint.startswith("run with `--env-file .env`")


def test_the_hint_has_each_step_that_the_flag_needs_first(fail):
    assert fail("env file {top}/my vars not found").hint.startswith("`sbx hide add 'my vars'`, then run")
    assert fail("env file {top}/web/.env not found").hint.startswith("create it, then run")
    assert "--workspace sync" in fail("docker: open .env: permission denied.", workspace="mount").hint


@pytest.mark.parametrize("path", ["../.env", "/etc/shadow", "a\x1b[2J.env", "."])
def test_a_guest_gets_no_other_file_suggested(fail, path):
    assert "--env-file" not in fail(f"docker: open {path}: no such file or directory.").hint


@pytest.mark.parametrize(("built", "attached"), [(None, ["devcontainer"]), (Report("/work"), [])])
def test_the_next_build_of_an_existing_container_gets_todays_tool(sandbox, monkeypatch, built, attached):
    names = []
    monkeypatch.setattr("sbx.agents.install.attach_layer", lambda _, name, *__: names.append(name))
    Container(source=SOURCE, built=built).store(sandbox)
    environment_step.ContainerStep().apply(change_of(sandbox))
    assert names == attached and Container.of(sandbox).built == built
