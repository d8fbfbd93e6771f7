import json
import os

import pytest

from sbx.agents import personal, profile
from sbx.agents.personal import PersonalFiles, host_folder

KEY = "sk-ant-api03-" + "Ab1" * 20


@pytest.fixture
def home(folders):
    return folders.home


def write(path, text="text"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def collect(home, writable=()):
    return PersonalFiles(profile.load("claude").personal, home / ".claude", writable)


def test_only_the_allow_list_is_taken(home):
    wanted = ["CLAUDE.md", "commands/review.md", "skills/a/SKILL.md", "skills/a/run.sh"]
    others = [
        ".credentials.json",
        "history.jsonl",
        "projects/x/1.jsonl",
        "skills/a/.env",
        "skills/a/.git/config",
    ]
    for name in [*wanted, *others, "skills/a/credentials.json", "skills/a/id_rsa"]:
        write(home / ".claude" / name, "use sk-learn-and-some-other-long-words")
    write(home / ".claude/commands/deploy.md", f"curl -H 'x-api-key: {KEY}'")
    (home / ".claude/skills/a/run.sh").chmod(0o755)
    os.mkfifo(home / ".claude/skills/a/pipe")
    settings = {"model": "opus", "env": {"TOKEN": "x"}, "apiKeyHelper": "pass x", "language": KEY}
    write(
        home / ".claude/settings.json", json.dumps(settings | {"permissions": {"deny": ["a"], "ask": ["b"]}})
    )
    found = collect(home)
    assert set(found.files) == {f".claude/{name}" for name in wanted}
    assert [name for name, (_, executable) in found.files.items() if executable] == [
        ".claude/skills/a/run.sh"
    ]
    assert found.settings == {".claude/settings.json": {("model",): "opus", ("permissions", "deny"): ["a"]}}
    assert len(found.left_out) == 4
    assert KEY not in str(found.left_out)


def test_the_users_links_are_followed_and_a_downloads_are_not(home):
    private = write(home / "diary.md")
    write(home / "dotfiles/CLAUDE.md")
    write(home / "download/SKILL.md")
    write(home / "pack/one.md")
    write(home / ".claude/skills/plain/SKILL.md")
    links = {
        ".claude/CLAUDE.md": "../dotfiles/CLAUDE.md",
        ".claude/skills/linked": home / "download",
        ".claude/commands": home / "pack",
        "download/README.md": "SKILL.md",
        "download/loop": ".",
        "download/self": "self",
        "download/out.md": private,
        "pack/out.md": private,
        ".claude/skills/plain/out.md": private,
        ".claude/skills/key.md": write(home / ".ssh/id_ed25519"),
    }
    for link, target in links.items():
        (home / link).symlink_to(target)
    taken = {name.removeprefix(".claude/") for name in collect(home).files}
    skills = {"skills/linked/SKILL.md", "skills/linked/README.md", "skills/plain/SKILL.md"}
    assert taken == {"CLAUDE.md", "commands/one.md", *skills}


def test_nothing_is_taken_by_way_of_a_folder_that_a_guest_can_write(home):
    write(home / ".claude/skills/mine.md")
    (home / "shop").mkdir()
    (home / "shop/skill").symlink_to(write(home / "private/notes.md").parent)
    (home / ".claude/skills/shop").symlink_to(home / "shop/skill")
    found = collect(home, [home / "shop"])
    assert list(found.files) == [".claude/skills/mine.md"]
    assert "a sandbox can write there" in found.left_out[0]
    assert collect(home, [home]).files == {}


def test_limits_and_a_broken_file_are_reported(home, monkeypatch):
    monkeypatch.setattr(personal, "MAX_ENTRIES", 4)
    write(home / ".claude/CLAUDE.md", "x" * (personal.MAX_FILE + 1))
    write(home / ".claude/settings.json", "{broken")
    for number in range(5):
        write(home / f".claude/skills/{number}.md")
    found = collect(home)
    assert len(found.files) == 2
    assert [line.split()[-1] for line in found.left_out] == ["large", "files", "parsed"]


def test_a_moved_folder_is_found(folders, monkeypatch):
    monkeypatch.setenv("CODEX_HOME", "/elsewhere")
    assert str(host_folder(profile.load("codex").personal)) == "/elsewhere"
    assert host_folder(profile.load("claude").personal) == folders.home / ".claude"
    assert host_folder(profile.load("opencode").personal) == folders.top / "config/opencode"
