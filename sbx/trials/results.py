"""An attempt's result: a commit that its trial keeps, apart from its machine and the user's repository."""

import contextlib
import os
import shlex
from collections.abc import Iterator

from pathspec import GitIgnoreSpec

from sbx.audit import reader
from sbx.base.errors import SbxError, UsageError
from sbx.policy import store as rules
from sbx.sandbox.record import SandboxRecord
from sbx.trials import edits
from sbx.trials.record import Result, Trial
from sbx.workspace import access, git, trees, work
from sbx.workspace.clone import pull
from sbx.workspace.record import Workspace
from sbx.workspace.trees import HostRepository

_EXPORT_TIMEOUT = 600
_MAX_LISTED = 200
# Tests, what configures or runs them, and files that would be loaded in place of the tools that do.
_PROTECTED = [
    "test",
    "tests",
    "spec",
    "specs",
    "__tests__",
    "__snapshots__",
    "__mocks__",
    "testdata",
    "e2e",
    "test_*.py",
    "*_test.*",
    "*.test.*",
    "*.spec.*",
    "*_spec.rb",
    "*Test.java",
    "*Tests.cs",
    "conftest.py",
    "pytest.ini",
    ".pytest.ini",
    "pytest.toml",
    ".pytest.toml",
    "tox.ini",
    "noxfile.py",
    "setup.cfg",
    "pyproject.toml",
    "package.json",
    ".npmrc",
    "jest.config.*",
    "vitest.config.*",
    "vitest.workspace.*",
    ".mocharc*",
    "playwright.config.*",
    "karma.conf.*",
    "phpunit.xml*",
    ".rspec",
    "Makefile",
    "GNUmakefile",
    "justfile",
    "Taskfile.y*ml",
    ".cargo",
    ".github",
    ".gitlab-ci.yml",
    ".circleci",
    ".ci",
    "Jenkinsfile",
    ".devcontainer",
    ".devcontainer.json",
    ".gitattributes",
    ".gitmodules",
    "mise.toml",
    ".mise.toml",
    ".tool-versions",
    "sitecustomize.py",
    "usercustomize.py",
    "*.pth",
    "*.pyc",
    "/pytest",
    "/pytest.py",
    "/unittest",
    "/unittest.py",
    "node_modules",
    ".venv",
    "venv",
    ".tox",
]


def protection(trial: Trial) -> GitIgnoreSpec:
    """The usual paths, the files that the check's command names, then the user's own."""
    try:
        words = shlex.split(trial.check or "")
        named = [os.path.normpath(word) for word in words if os.path.isfile(f"{trial.project}/{word}")]
        return GitIgnoreSpec.from_lines([*_PROTECTED, *(f"/{each}" for each in named), *trial.protect])
    except ValueError as error:
        raise UsageError(
            f"--check or --protect cannot be read: {error}", "check its quotes and globs"
        ) from None


@contextlib.contextmanager
def opened(trial: Trial) -> Iterator[HostRepository]:
    """The project's repository, with a scratch one that has the trial's commits."""
    assert trial.repository
    with trees.open_repository(trial, trial.repository) as source:
        if (start := source.record.start) and not source.scratch.resolve(f"{start}^{{commit}}"):
            raise SbxError(
                f"git has pruned {start[:10]}, which this trial of an earlier sbx began with",
                f"`sbx pull -n {trial.base}-NUMBER` brings an attempt's work from its machine",
            )
        yield source


def keep(owner: trees.Owner, source: HostRepository, commits: list[str], known: list[str]) -> None:
    """The user may rewrite and prune any of their commits, so `known` names only what is kept already."""
    source.pack(f"{trees.kept_dir(owner)}/{source.record.key}/pack/pack", commits, known)


def original(trial: Trial) -> str:
    assert trial.repository and trial.repository.sent
    return trial.repository.sent


def protected_changes(trial: Trial, source: HostRepository, commit: str) -> dict[str, trees.Change]:
    """Also of submodules, and of ignored files: one added by force could replace an installed tool."""
    changes, spec = trees.changes(source.scratch, original(trial), commit), protection(trial)
    ignored = set(source.real.ignored(path for path, change in changes.items() if not change.old))
    return {
        path: change
        for path, change in changes.items()
        if spec.match_file(path) or path in ignored or git.GITLINK in [each.mode for each in change if each]
    }


def judged_commit(trial: Trial, source: HostRepository, commit: str) -> str:
    """The result with the protected paths as they were."""
    restored = {path: change.old for path, change in protected_changes(trial, source, commit).items()}
    if not restored:
        return commit
    tree = trees.overlay(source.scratch, commit, restored)
    return trees.commit(source.scratch, tree, commit, "Protected files as they were")


def export(trial: Trial, sandbox: SandboxRecord) -> Result:
    assert trial.snapshot
    scripts = access.scripts_of(sandbox, timeout=_EXPORT_TIMEOUT)
    with work.fetched(sandbox, Workspace.of(sandbox), scripts) as works:
        if changed := [each.source.record.path for each in works[1:] if each.changes]:
            raise SbxError(
                f"it changed the submodule {changed[0]}, which one commit cannot hold",
                f"`sbx pull -n {sandbox.name}` brings its work",
            )
        source, checked = works[0].source, pull.as_commit(works, sandbox)
        commit, has_edits = edits.set_apart(works[0], checked, trial.subject, trial.created)
        is_left_out = bool(works[0].carried) and not has_edits
        keep(trial, source, [commit, checked], [original(trial)])
        pull.fetch_large_files(source, [commit, checked], scripts)
        counts = trees.line_counts(source.scratch, original(trial), checked)
        protected = list(protected_changes(trial, source, checked))[:_MAX_LISTED]
    policy, (last,) = rules.load(sandbox), reader.records(sandbox.id, last=1)
    return Result(
        commit=commit,
        with_edits=checked if is_left_out else None,
        edits="left-out" if is_left_out else "own-commit" if has_edits else None,
        snapshot=trial.snapshot,
        policy_revision=policy.revision,
        policy_digest=policy.digest,
        audit_record=last["n"],
        audit_hash=last["hash"],
        files=len(counts),
        added=sum(each[0] for each in counts),
        removed=sum(each[1] for each in counts),
        protected=[os.fsencode(path).decode(errors="replace") for path in protected],
    )
