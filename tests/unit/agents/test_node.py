"""The scripts that tie a layer's programs to its Node, with shell scripts that stand in for Node."""

import shutil
import subprocess

import pytest

from sbx.agents import install
from sbx.agents.profile import Install


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(install, "NODE_UNPACKED", str(tmp_path / "unpacked"))
    layer, project = tmp_path / "layer", tmp_path / "project"
    script(tmp_path / "unpacked/LICENSE", "")

    def run(first_line, own='echo own "$@"; command -v node; exit 0', theirs='echo theirs "$@"'):
        script(tmp_path / "unpacked/bin/node", f"#!/bin/sh\n{own}\n")
        if theirs:
            script(project / "node", f"#!/bin/sh\n{theirs}\n")
        script(layer / "cli.js", f"{first_line}\necho itself\n")
        (layer / "tool").symlink_to("cli.js")
        subprocess.run(["bash", "-ec", install.keep_node_script(str(layer), ["tool"])], cwd=layer, check=True)
        assert (layer / "tool").is_symlink()
        done = subprocess.run([layer / "tool", "a b"], env={"PATH": project}, capture_output=True, text=True)
        return (done.stdout + done.stderr).replace(f"{tmp_path}/", "").splitlines()

    return run


@pytest.mark.parametrize(
    ("first_line", "flags"),
    [
        ("#!/usr/bin/env node", ""),
        ("#! /usr/bin/env node\r", ""),
        ("#!/usr/bin/nodejs", ""),
        ("#!/usr/bin/env -S node --no-warnings", "--no-warnings "),
    ],
)
def test_a_script_gets_the_layers_node_and_its_children_the_projects(run, first_line, flags):
    assert run(first_line) == [f"own {flags}layer/tool a b", "project/node"]


def test_another_kind_of_program_is_left_alone(run):
    assert run(f"#!{shutil.which('sh')}") == ["itself"]


def test_a_container_that_cannot_run_it_uses_its_own(run):
    assert run("#!/usr/bin/env node", own="exit 127") == ["theirs layer/tool a b"]


def test_a_container_with_neither_is_told_what_it_lacks(run):
    (said,) = run("#!/usr/bin/env node", own="exit 127", theirs=None)
    assert said.startswith("tool cannot run in this container: add node")


def test_what_npm_installs_brings_it_unless_the_profile_says_otherwise():
    assert Install(version="1", npm="tool").has_node
    assert not Install(version="1", npm="tool", node=False).has_node
    assert not Install(version="1", npm="tool", npm_native="tool-linux@{version}").has_node
    assert Install(version="1", script="true", node=True).has_node


def test_another_node_is_another_layer_only_for_those_that_bring_it(monkeypatch):
    def names():
        installs = (Install(version="1", npm="tool", node=each) for each in (True, False))
        return [install.layer_file_name("tool", each, "1") for each in installs]

    before = names()
    monkeypatch.setattr(install, "NODE_VERSION", "99.0.0")
    assert [old == new for old, new in zip(before, names(), strict=True)] == [False, True]
