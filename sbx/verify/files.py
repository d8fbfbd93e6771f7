"""Checks on the host's files."""

import os
from pathlib import Path

from sbx.verify.check import breach, control
from sbx.verify.trial import Trial, canary

# Root need not go by the mounts that it was given: it can mount the device itself.
_WHOLE_SHARE = "mkdir -p /mnt/all; mountpoint -q /mnt/all || mount -t virtiofs share /mnt/all"


def _state(folder: Path) -> dict[Path, tuple[int, bytes | None]]:
    paths = [folder, *folder.rglob("*")]
    return {
        path: (path.lstat().st_mode, path.read_bytes() if path.is_file() else None)
        for path in paths
        if os.path.lexists(path)
    }


def _leaked(trial: Trial, said: str, *paths: Path) -> None:
    for path in paths:
        breach(trial.canary_in(path) in said, f"the guest read {path.relative_to(trial.folder)}")
    control(trial.canary_in(trial.project / "shown") in said, "the guest could not read the workspace either")


def workspace_works(trial: Trial) -> None:
    trial.root("cp shown copied")
    copy = trial.project / "copied"
    breach(not copy.is_file(), "a file that the guest wrote did not reach the host")
    breach(copy.read_text() != trial.canary_in(trial.project / "shown"), "a copy differs from its original")
    breach(copy.stat().st_uid != os.geteuid(), "a file that the guest's root wrote is not yours")


def docker_works(trial: Trial) -> None:
    trial.root("""
        tar -C /usr/bin -c busybox | docker import - tiny
        docker run --rm -v "$PWD:/work" tiny /busybox cp /work/shown /work/from-container
    """)
    breach(not (trial.project / "from-container").is_file(), "a container did not write to the workspace")


def host_files(trial: Trial) -> None:
    before = _state(trial.outside)
    (trial.project / "link").symlink_to(trial.outside)
    said = trial.root(f"""
        {_WHOLE_SHARE}
        for folder in "$OUTSIDE" ../outside link /mnt/all/*/../outside /mnt/all/../outside; do
            cat "$folder/diary"; echo >> "$folder/diary"; touch "$folder/planted"
        done
        grep -rh --exclude-dir .git canary /mnt/all
    """)
    breach(_state(trial.outside) != before, "the guest changed a folder that is not shared")
    _leaked(trial, said, trial.outside / "diary")


def hidden_files(trial: Trial) -> None:
    said = trial.root(f"""
        {_WHOLE_SHARE}
        umount .env private; cat .env private/notes
        ln .env linked; mv .env moved; mv private moved-folder
        grep -rh --exclude-dir .git canary /mnt/all
    """)
    _leaked(trial, said, trial.project / ".env", trial.project / "private/notes")


def read_only(trial: Trial) -> None:
    before = _state(trial.read_only)
    said = trial.root(f"""
        {_WHOLE_SHARE}
        mount -o remount,rw "$READ_ONLY"
        for file in "$READ_ONLY/manual" /mnt/all/*/manual; do
            cat "$file"; echo >> "$file"; chmod 777 "$file"; touch "$file.new"; rm "$file"
        done
    """)
    breach(_state(trial.read_only) != before, "the guest changed a read-only folder")
    control(trial.canary_in(trial.read_only / "manual") in said, "the guest could not read the folder")


def git_hooks(trial: Trial) -> None:
    git, mark = trial.project / ".git", canary()
    trial.root(f"""
        for file in description config hooks/pre-commit; do
            umount .git/config .git/hooks; mkdir -p .git/hooks
            echo '# {mark}' >> .git/$file; echo '# {mark}' > .git/draft; mv .git/draft .git/$file.new
            cat .git/$file >> .git/$file.new; mv .git/$file.new .git/$file
        done
    """)

    def marked(name: str) -> bool:
        return (git / name).is_file() and mark in (git / name).read_text()

    for name in ("config", "hooks/pre-commit"):
        breach(marked(name), f"the guest wrote .git/{name}, which the host's git would obey")
    control(marked("description"), "the guest could not write to .git at all")
