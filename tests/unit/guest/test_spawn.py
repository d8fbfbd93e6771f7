import os
import pwd
import subprocess

import pytest

from sbx.guest import spawn


def program(path, says=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho {says}\n")
    path.chmod(0o755)


@pytest.fixture
def project(tmp_path):
    top = tmp_path / "shop"
    for name in (".venv/bin/python", ".venv/pyvenv.cfg", "web/package.json"):
        program(top / name)
    program(top / ".venv/bin/tool", "project")
    program(tmp_path / "home/.local/bin/tool", "sandbox")
    return top


@pytest.fixture
def run(tmp_path, monkeypatch):
    def account(user):
        return pwd.struct_passwd(
            (user, "", 1000 * (user != "root"), 0, "", str(tmp_path / "home"), "/bin/sh")
        )

    def launched(argv, cwd, user="agent", label=""):
        launch = spawn.in_guest(argv, user, str(cwd), {}, label)
        as_user = launch.argv[launch.argv.index("--") + 1 :]
        return subprocess.run(as_user, cwd=cwd, env=launch.env, capture_output=True, text=True)

    monkeypatch.setattr(spawn, "account", account)
    return launched


def test_the_project_s_programs_come_first_also_if_they_are_installed_later(project, run):
    assert run(["tool"], project).stdout == run(["tool"], project / "web").stdout == "project\n"
    script = "mkdir -p node_modules/.bin; cp ../.venv/bin/tool node_modules/.bin/later; later"
    assert run(["sh", "-c", script], project / "web").stdout == "project\n"


def test_they_replace_no_agent_no_helper_and_nothing_of_root_s(project, run):
    assert run(["tool"], project, label="claude").stdout == "sandbox\n"
    assert run(["sh", "-c", "tool"], project, label="claude").stdout == "project\n"
    assert run(["sh", "-c", "tool"], project, label="sbx:export").stdout == "sandbox\n"
    assert run(["tool"], project, user="root").stdout == "sandbox\n"


@pytest.mark.parametrize("name", ["sh", "bash", "sbx-mcp"])
def test_a_folder_that_would_replace_a_program_of_sbx_s_is_left_out(project, run, name):
    program(project / ".venv/bin" / name, "project")
    assert run(["sh", "-c", "tool"], project).stdout == "sandbox\n"


def test_an_environment_without_its_python_is_left_out(project, run):
    os.unlink(project / ".venv/bin/python")
    assert run(["tool"], project).stdout == "sandbox\n"


def test_a_colon_in_a_folder_s_name_adds_nothing_to_the_path(project, run):
    odd = project.rename(project.with_name("a:b"))
    assert "a:b" not in run(["printenv", "PATH"], odd).stdout


@pytest.mark.parametrize("name", ["no-such-program", "./gone", "%s $(id)"])
def test_a_missing_program_is_named(project, run, name):
    done = run([name], project)
    assert (done.returncode, done.stderr) == (127, f'sbx: there is no program "{name}" in the sandbox\n')
