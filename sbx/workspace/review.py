"""Which changes will later run on the host or in CI, and so deserve a look first."""

import contextlib
import functools
import os
import re
import stat
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Literal, NamedTuple

from sbx.base.errors import SbxError
from sbx.base.text import one_line
from sbx.sandbox.record import SandboxRecord
from sbx.tree import nofollow
from sbx.workspace import git, scan, trees
from sbx.workspace.record import Workspace

if TYPE_CHECKING:
    from sbx.workspace.work import Work

# Each glob matches a file or a folder at any depth, whatever its case. The first match counts.
_KINDS = {
    "sets what sandboxes may do": "sbx.toml",
    "runs in CI": """
        .github/workflows .github/actions action.yml action.yaml .gitlab-ci.yml .gitlab/ci .circleci
        .buildkite .travis.yml .drone.yml .woodpecker .woodpecker.yml .forgejo .gitea/workflows .ci
        .cirrus.yml Jenkinsfile* azure-pipelines*.yml bitbucket-pipelines.yml appveyor.yml .appveyor.yml
        cloudbuild.y*ml buildspec.yml .readthedocs.y*ml netlify.toml vercel.json""",
    "runs as a git hook": """
        .husky .huskyrc* .githooks .git-hooks .pre-commit-config.y*ml .pre-commit-hooks.y*ml
        lefthook*.y*ml .lefthook* lefthook*.toml .overcommit.yml .lintstagedrc* lint-staged.config.*
        .simple-git-hooks*""",
    "changes what git does": ".gitmodules .gitattributes .lfsconfig .gitconfig .git",
    "runs when you enter the folder": """
        .envrc .envrc.* .autoenv* .mise.toml .mise.*.toml mise.toml mise.*.toml .mise .tool-versions
        flake.nix shell.nix default.nix devbox.json devenv.nix .rvmrc""",
    "is obeyed by editors": """
        .vscode .idea .run .zed .helix .devcontainer .devcontainer.json *.code-workspace
        *.sublime-project .exrc .nvim.lua .nvimrc .vimrc .lvimrc .lazy.lua .dir-locals.el""",
    "is obeyed by coding agents": """
        .claude .codex .gemini .cursor .cursorrules .windsurf .windsurfrules .clinerules .roo .continue
        .opencode .agents opencode.json* .aider.conf.yml .mcp.json mcp.json CLAUDE.md CLAUDE.local.md
        AGENTS.md AGENTS.override.md GEMINI.md .github/copilot* .github/hooks .github/agents
        .github/instructions""",
    "decides what gets installed": """
        *.lock *.lockb *.lockfile package-lock.json npm-shrinkwrap.json pnpm-lock.yaml
        pnpm-workspace.yaml go.sum go.mod go.work packages.lock.json Package.resolved pylock*.toml
        .terraform.lock.hcl requirements*.txt constraints*.txt .npmrc .yarnrc* bunfig.toml pip.conf
        uv.toml nuget.config Pipfile""",
    "runs on install": """
        package.json .pnpmfile.cjs .pnp.cjs .yarn/releases .yarn/plugins binding.gyp setup.py setup.cfg
        pyproject.toml *.pth sitecustomize.py usercustomize.py Gemfile *.gemspec composer.json Podfile
        Brewfile install.sh setup.sh bootstrap.sh postinstall.* preinstall.*""",
    "runs on build": """
        Makefile GNUmakefile Makefile.* *.mk justfile .justfile Taskfile.y*ml Rakefile CMakeLists.txt
        *.cmake meson.build configure configure.ac build.rs Cargo.toml .cargo rust-toolchain* build.zig
        *.gradle *.gradle.kts gradlew gradle/wrapper mvnw .mvn pom.xml build.sbt mix.exs Package.swift
        *.csproj Directory.Build.* BUILD.bazel MODULE.bazel *.bzl .bazelrc tox.ini noxfile.py conftest.py
        Dockerfile* *.dockerfile Containerfile docker-compose*.y*ml compose.y*ml compose.*.y*ml
        Vagrantfile Tiltfile Procfile *.config.js *.config.cjs *.config.mjs *.config.ts *.config.mts
        .eslintrc.*js .prettierrc.*js""",
}
_LEAVES = "is a link that leaves the project"
_EXECUTABLE = "is a new executable"
_BARE = "can make its folder a git repository"
_ORDER = [_LEAVES, _BARE, *_KINDS, _EXECUTABLE]
# File times come from a clock that lags by a tick.
_TICK = 0.02


@functools.cache
def _pattern(globs: str) -> re.Pattern[str]:
    choices = "|".join(re.escape(glob).replace(r"\*", "[^/]*") for glob in globs.split())
    return re.compile(rf"(?:^|/)(?:{choices})(?:/|\Z)", re.IGNORECASE)


class Flag(NamedTuple):
    path: str
    why: str


def reason(
    path: str, link: str | None = None, new_executable: bool = False, gone: bool = False
) -> str | None:
    """`link` is where the path leads, if it is a symbolic link. What is `gone` runs no more."""
    if link is not None and (not nofollow.link_stays_inside(path, link) or ".git" in link.lower().split("/")):
        return _LEAVES
    if os.path.basename(path) == "HEAD":
        return _BARE
    # A link called .github stands for all that a folder of that name could hold.
    names = [path, f"{path}/workflows"] if link is not None else [path]
    named = (why for why, globs in _KINDS.items() if any(map(_pattern(globs).search, names)))
    why = next(named, _EXECUTABLE if new_executable else None)
    return None if gone and why and why.startswith("runs ") else why


def kind_of(old: object, new: object) -> Literal["added", "modified", "deleted"]:
    return "deleted" if not new else "modified" if old else "added"


def covers(chosen: str, path: str) -> bool:
    """Whether a file, folder or glob that the user named stands for the path."""
    return chosen == "." or f"{path}/".startswith(f"{chosen.rstrip('/')}/") or fnmatchcase(path, chosen)


def ordered(flags: Sequence[Flag]) -> list[Flag]:
    return sorted(set(flags), key=lambda flag: (_ORDER.index(flag.why), flag.path))


def flag_lines(flags: Sequence[Flag], most: int | None = None) -> list[str]:
    flags = ordered(flags)
    lines = [f"  {one_line(flag.path, 300)}  {flag.why}" for flag in flags[:most]]
    if len(flags) > len(lines):
        lines.append(f"  and {len(flags) - len(lines)} more: `sbx diff` lists them")
    return ["Look at these before you use them on the host:", *lines] if lines else []


def of_works(works: "Sequence[Work]") -> list[Flag]:
    """In the files as they are now, and at the tip of each branch that a pull would make."""
    flags = []
    for work in works:
        changed = set(work.changes.items())
        for tip in filter(None, {work.head, *work.others.values()}):
            base = work.since if tip == work.head else work.merge_base(tip)
            changed.update(trees.changes(work.scratch, base, tip).items())
        for path, (old, new) in changed:
            inside, mode, link = work.source.inside(path), new and new.mode, None
            if new and mode == git.SYMLINK:
                with work.scratch.running("cat-file", "blob", new.blob) as content:
                    link = os.fsdecode(content.read(4096))
            if why := reason(
                inside, link, mode == git.EXECUTABLE and not (old and old.mode == mode), not new
            ):
                flags.append(Flag(inside, why))
    return flags


def touched_since(top: str, time: float) -> dict[str, int]:
    """The mode of each file that changed since `time`. It uses ctime, which a guest cannot set."""
    found = {}
    for _, entries in scan.walk(top):
        for entry in entries or ():
            with contextlib.suppress(OSError):
                about = None if scan.is_folder(entry) else entry.stat(follow_symlinks=False)
                if about and about.st_ctime >= time - _TICK:
                    found[entry.path[len(top) + 1 :]] = about.st_mode
    return found


def of_files(sandbox: SandboxRecord, touched: dict[str, int]) -> list[Flag]:
    """For a mounted project, where ignored files count too."""
    executable = [path for path, mode in touched.items() if stat.S_ISREG(mode) and mode & 0o100]
    new = set(executable).difference(_expected_executables(sandbox, executable))
    flags = []
    for path, mode in touched.items():
        with contextlib.suppress(OSError):
            link = os.readlink(f"{sandbox.project}/{path}") if stat.S_ISLNK(mode) else None
            if why := reason(path, link, path in new):
                flags.append(Flag(path, why))
    return flags


def _expected_executables(sandbox: SandboxRecord, paths: list[str]) -> Iterator[str]:
    """Those that were there from the start, and what a build leaves in ignored folders."""
    for record in Workspace.of(sandbox).repositories[:1] if paths else ():
        repository = git.Git(record.git_dir, sandbox.project)
        with contextlib.suppress(SbxError, OSError):
            yield from repository.ignored(paths)
            if record.start:
                listed = git.split(repository("ls-tree", "-r", "-z", record.start, timeout=20))
                yield from (line.partition("\t")[2] for line in listed if line.startswith(git.EXECUTABLE))
