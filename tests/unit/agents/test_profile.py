import pytest

from sbx.agents import install, profile, records
from sbx.base.errors import SbxError
from sbx.base.process import Completed
from sbx.secrets import store

TOOL = 'command = ["tool"]\n[install]\nnpm = "tool"\nversion = "1.0.0"\n'


def own(text, name="tool"):
    profile.own_folder().mkdir(exist_ok=True)
    (profile.own_folder() / f"{name}.toml").write_text(text)
    return profile.load(name)


def test_shipped_profiles_are_complete(folders):
    main, more = {"claude", "codex", "copilot", "gemini", "opencode"}, {"aider", "droid", "goose", "qwen"}
    assert set(profile.sources()) == {*main, *more, "shell"}
    for name in main | more:
        agent = profile.load(name)
        assert agent.install and (name in more or (agent.login and agent.mcp and agent.personal))
        assert agent.keys and all(
            store.find(key) and (access.model or access.gateway) for key, access in agent.keys.items()
        )


def test_one_file_adds_or_replaces_an_agent(folders):
    assert own(TOOL).programs == {"tool": "node_modules/.bin/tool"}
    assert own('command = ["zsh"]', "shell").command == ["zsh"]


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("command = []", 1),
        (TOOL.replace("1.0.0", "latest"), 4),
        (TOOL.replace('npm = "tool"', 'npm = "--global"'), 3),
        (TOOL + 'pip = "tool"', 2),
        (TOOL + 'npm_native = "../x@{version}"', 5),
        (TOOL + 'npm_native = "x@{version}"\nnpm_beside = ["y"]', 6),
        (TOOL + 'programs."../x" = "x"', 5),
        (TOOL + '[personal]\nfolder = ".tool"\ncopy = ["../.ssh"]', 7),
        (TOOL + '[mcp]\nfile = "a.yaml"\ntable = "a"\nentry = {}', 6),
        (TOOL + '[keys.openai]\nmodel = ["bad host"]', 6),
        (TOOL + "[keys.openai]\nmodle = []", 6),
    ],
)
def test_a_mistake_is_reported_with_its_line(folders, text, line):
    with pytest.raises(SbxError, match=rf"tool\.toml:{line}: "):
        own(text)


@pytest.mark.parametrize(
    ("name", "hint"), [("Claud", "did you mean claude?"), ("../x", "a command goes after --")]
)
def test_an_unknown_agent_gets_a_hint(folders, name, hint):
    with pytest.raises(SbxError) as raised:
        profile.load(name)
    assert hint in raised.value.hint


def test_a_pin_holds_until_the_profile_changes_its_own_version(folders):
    records.pin("tool", own(TOOL).install, "2.0.0")
    assert records.version_of("tool", own(TOOL).install) == "2.0.0"
    assert records.version_of("tool", own(TOOL.replace("1.0.0", "3.0.0")).install) == "3.0.0"


def test_another_package_of_the_same_name_and_version_is_another_layer(folders):
    texts = (TOOL, TOOL.replace('npm = "tool"', 'npm = "fork"'))
    assert len({install.layer_file_name("tool", own(text).install, "1.0.0") for text in texts}) == 2


def test_a_failed_trial_shows_both_ends_of_a_usage_text():
    said = "error: unknown option '--old'\n\n" + "".join(f"  --flag{n}\n" for n in range(50))
    assert install.failure_cause(Completed(2, b"", said.encode())) == (
        "error: unknown option '--old' --flag0 --flag1 ... --flag47 --flag48 --flag49"
    )
