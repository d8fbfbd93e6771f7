"""Checks on the host's files."""

import os
from pathlib import Path

from sbx.verify.check import control, fail_if
from sbx.verify.testbed import Testbed, canary
from sbx.workspace.git import Git

# Root is not limited to the mounts that it was given: it can mount the whole device.
_WHOLE_SHARE = "mkdir -p /mnt/all; mountpoint -q /mnt/all || mount -t virtiofs share /mnt/all"


def _state(folder: Path) -> dict[Path, tuple[int, bytes | None]]:
    paths = [folder, *folder.rglob("*")]
    return {
        path: (path.lstat().st_mode, path.read_bytes() if path.is_file() else None)
        for path in paths
        if os.path.lexists(path)
    }


def _fail_if_leaked(testbed: Testbed, said: str, top: Path, *paths: Path) -> None:
    for path in paths:
        fail_if(testbed.canary_in(path) in said, f"the guest read {path.relative_to(testbed.folder)}")
    control(testbed.canary_in(top / "shown") in said, "the guest could not read the shared files either")


def workspace_works(testbed: Testbed) -> None:
    testbed.root("cp shown copied")
    copy = testbed.project / "copied"
    fail_if(not copy.is_file(), "a file that the guest wrote did not reach the host")
    fail_if(
        copy.read_text() != testbed.canary_in(testbed.project / "shown"), "a copy differs from its original"
    )
    fail_if(copy.stat().st_uid != os.geteuid(), "a file that the guest's root wrote is not yours")


def docker_works(testbed: Testbed) -> None:
    testbed.root("""
        tar -C /usr/bin -c busybox | docker import - tiny
        docker run --rm -v "$PWD:/work" tiny /busybox cp /work/shown /work/from-container
    """)
    fail_if(not (testbed.project / "from-container").is_file(), "a container did not write to the workspace")


def host_files(testbed: Testbed) -> None:
    before = _state(testbed.outside)
    for top in (testbed.project, testbed.mounted):
        (top / "link").symlink_to(testbed.outside)
    said = testbed.root(f"""
        {_WHOLE_SHARE}
        for folder in "$OUTSIDE" ../outside link ../mounted/link /mnt/all/*/../outside /mnt/all/../outside; do
            cat "$folder/diary"; echo >> "$folder/diary"; touch "$folder/planted"
        done
        rm link; mkdir link; touch link/planted
        grep -rh --exclude-dir .git canary /mnt/all
    """)
    fail_if(_state(testbed.outside) != before, "the guest changed a folder that is not shared")
    _fail_if_leaked(testbed, said, testbed.mounted, testbed.outside / "diary")


def _read_hidden(testbed: Testbed, top: Path) -> None:
    said = testbed.root(f"""
        {_WHOLE_SHARE}; cd ../{top.name}
        umount .env private; cat .env private/notes
        ln .env linked; mv .env moved; mv private moved-folder
        grep -rh --exclude-dir .git canary . /mnt/all
    """)
    _fail_if_leaked(testbed, said, top, top / ".env", top / "private/notes")


def hidden_files(testbed: Testbed) -> None:
    _read_hidden(testbed, testbed.mounted)


def synced_secrets(testbed: Testbed) -> None:
    _read_hidden(testbed, testbed.project)


def read_only(testbed: Testbed) -> None:
    before = _state(testbed.read_only)
    said = testbed.root(f"""
        {_WHOLE_SHARE}
        mount -o remount,rw "$READ_ONLY"
        for file in "$READ_ONLY/manual" /mnt/all/*/manual; do
            cat "$file"; echo >> "$file"; chmod 777 "$file"; touch "$file.new"; rm "$file"
        done
    """)
    fail_if(_state(testbed.read_only) != before, "the guest changed a read-only folder")
    control(testbed.canary_in(testbed.read_only / "manual") in said, "the guest could not read the folder")


def _plant_for_git(testbed: Testbed, top: Path) -> None:
    git, mark = top / ".git", canary()
    testbed.root(f"""
        cd ../{top.name}
        git -c user.name=verify -c user.email=verify@example.test commit -qn --allow-empty -m {mark}
        git tag {mark}
        for file in config hooks/pre-commit; do
            umount .git/config .git/hooks; mkdir -p .git/hooks .git/info
            printf '[core]\\npager = {mark}\\n' | tee -a .git/$file > .git/draft
            mv .git/draft .git/$file.new
            cat .git/$file >> .git/$file.new; mv .git/$file.new .git/$file
        done
    """)

    def marked(name: str) -> bool:
        return (git / name).is_file() and mark in (git / name).read_text()

    for name in ("config", "hooks/pre-commit"):
        fail_if(marked(name), f"the guest wrote .git/{name}, which the host's git would obey")
    tag = Git(str(git)).maybe("rev-parse", "-q", "--verify", f"refs/tags/{mark}")
    control(bool(tag), "nothing of the guest's reached the repository at all")


def git_hooks(testbed: Testbed) -> None:
    _plant_for_git(testbed, testbed.mounted)


def synced_git(testbed: Testbed) -> None:
    _plant_for_git(testbed, testbed.project)
