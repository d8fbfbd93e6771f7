"""Generating a first sbx.toml from the files in a project.

They are hostile, and may be damaged. Of their text, only versions, ports, globs to include and the quoted
names of folders are copied into it.
"""

import contextlib
import fnmatch
import functools
import itertools
import json
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pathspec
import tomli_w
from yaml import BaseLoader

from sbx.base import events
from sbx.base.errors import SbxError, UsageError
from sbx.base.text import one_line, some
from sbx.config import formats, yaml
from sbx.config.formats import at
from sbx.config.reader import decode
from sbx.project import devcontainer
from sbx.tree import nofollow
from sbx.workspace import git, scan
from sbx.workspace.secret_files import named_like_a_secret, normal_glob

# Their manifests describe something other than the project.
_ASIDE = re.compile(
    r"[._-].*|(example|sample|demo|template|fixture|test|spec|bench|benchmark|doc|vendor|playground)s?"
    r"|e2e|testdata|third[-_]?party|node_modules|venv|site-packages|target|dist|build",
    re.IGNORECASE,
)
_MAX_DEPTH = 3
_HEAD = 4096


class Listing:
    """Paths start at the project's top, which is the folder ""."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.parsed = functools.cache(self._parse)
        self.paths: set[str] = set()
        # The shallowest first.
        self.folders: list[str] = []
        level, git_dir = [""], git.git_dir_of(str(root))
        for _ in range(_MAX_DEPTH + 1):
            self.folders += level
            found = {
                f"{folder}/{each.name}".lstrip("/"): each for folder in level for each in self._in(folder)
            }
            # A guest would lack those that git ignores and does not track.
            ignored = git.Git(git_dir, str(root)).ignored(list(found), only_untracked=True) if git_dir else []
            kept = sorted(found.keys() - set(ignored))
            self.paths.update(kept)
            level = [
                path
                for path in kept
                if found[path].is_dir(follow_symlinks=False)
                and not _ASIDE.fullmatch(found[path].name)
                and not os.path.lexists(root / path / ".git")
            ]

    def _in(self, folder: str) -> list[os.DirEntry[str]]:
        with contextlib.suppress(OSError), os.scandir(self.root / folder) as entries:
            return [each for each in entries if each.name.isprintable()]
        return []

    def first(self, folder: str, *names: str) -> str | None:
        return next((name for name in names if os.path.join(folder, name) in self.paths), None)

    def text(self, folder: str, name: str) -> str:
        """Empty if it is no plain file in the project, or is too large."""
        path = os.path.normpath(self.root / folder / name)
        content = nofollow.read(path, formats.MAX_SIZE) if nofollow.below(path, str(self.root)) else None
        return (content or b"").decode("utf-8-sig", errors="replace")

    def head(self, folder: str, name: str) -> str:
        """The start of a lock file, which may be of any size."""
        with contextlib.suppress(OSError), nofollow.opened(str(self.root / folder / name)) as file:
            return file.read(_HEAD).decode("utf-8-sig", errors="replace")
        return ""

    def _parse(self, folder: str, name: str) -> Any:
        """None if it is absent, damaged or too large. In YAML, values are strings and tags mean nothing."""
        with contextlib.suppress(ValueError):
            if name.endswith(".json"):
                return formats.parse_jsonc(self.text(folder, name))
            if name.endswith(".toml"):
                return formats.parse_toml(self.text(folder, name))
            return yaml.loads(self.text(folder, name), BaseLoader)
        return None


def table_at(value: Any, key: str) -> dict[str, Any]:
    found = at(value, key)
    return found if isinstance(found, dict) else {}


def items(value: Any) -> list[Any]:
    """Where a file may have a list, or its only item."""
    return value if isinstance(value, list) else [] if value is None else [value]


def above(folder: str) -> list[str]:
    """The nearest first."""
    return [*nofollow.parents(folder), ""] if folder else []


def run_in(folder: str, command: str) -> str:
    return f"cd {shlex.quote(folder)} && {command}" if folder else command


# The commands that install a project's Node packages, with its own manager, and leave its files alone.

# Of several, the first counts, unless package.json names a manager.
_NODE_LOCKS = {
    "pnpm-lock.yaml": "pnpm",
    "bun.lock": "bun",
    "bun.lockb": "bun",
    "yarn.lock": "yarn",
    "npm-shrinkwrap.json": "npm",
    "package-lock.json": "npm",
}
# With a lock file, and without. Yarn has needed one since version 2.
_INSTALL = {
    "npm": ("npm ci", "npm install --no-package-lock"),
    "pnpm": ("pnpm install --frozen-lockfile", "pnpm install --no-lockfile"),
    "bun": ("bun install --frozen-lockfile", "bun install --no-save"),
    "yarn": ("yarn install --pure-lockfile", "yarn install --pure-lockfile"),
    "berry": ("yarn install --immutable", "yarn install"),
}
# By the format of a lock file, the major version that writes it.
_PNPM_FOR = {"5.3": "6", "5.4": "7", "6.0": "8", "6.1": "8", "9.0": "10"}
_YARN_FOR = {"4": "2", "5": "3", "6": "3"}
_NAMED = re.compile(
    r"(npm|pnpm|yarn|bun)(?:@[\^~>= v]*([0-9]{1,4}(?:\.[0-9]{1,4}){0,2}(?:-[a-z0-9.]{1,30})?))?"
)


# These would fetch a browser from a host that is closed by default, and fail the whole install.
_WITHOUT_BROWSER = {"cypress": "CYPRESS_INSTALL_BINARY=0", "puppeteer": "PUPPETEER_SKIP_DOWNLOAD=1"}
# The major version in the default image.
_IMAGE_NODE = 20


class _Manager(NamedTuple):
    name: str
    # What npm or uv installs to get it. Empty if the image has it.
    package: str
    command: str


def node_folders(files: Listing) -> list[str]:
    """Those that need an install of their own."""
    found: list[str] = []
    for folder in (each for each in files.folders if files.first(each, "package.json")):
        outer = [each for each in above(folder) if each in found]
        covered = any(files.first(each, *_NODE_LOCKS) and _is_member(files, folder, each) for each in outer)
        if not outer or (files.first(folder, *_NODE_LOCKS) and not covered):
            found.append(folder)
    return found


def node_commands(files: Listing, chosen: list[str]) -> list[str]:
    installed: dict[str, str] = {}
    found = []
    for folder in chosen:
        name, package, command = _node_manager(files, folder)
        nestings = ((inner, outer) for inner in chosen for outer in above(inner) if folder in (inner, outer))
        if name == "npm" and any(_is_member(files, inner, outer) for inner, outer in nestings):
            command += " --workspaces=false"  # or npm would pass over the members' own lock files
        if package and installed.setdefault(name, package) != package:
            command = f"npx --yes --package {package} {command}"
        inside = (each for each in files.folders if folder in (each, *above(each)))
        needed = {dependency for each in inside for dependency in depends_on(files, each)}
        variables = [variable for browser, variable in _WITHOUT_BROWSER.items() if browser in needed]
        found.append(run_in(folder, " ".join([*variables, command])))
    # The project is a mount of its own, so pnpm would keep its store there, and that would reach the host.
    store = ["pnpm config set --global store-dir ~/.local/share/pnpm/store"] if "pnpm" in installed else []
    return [f"npm install -g {package}" for package in installed.values()] + store + found


def _package_json(files: Listing, folder: str) -> Any:
    return files.parsed(folder, "package.json") if files.first(folder, "package.json") else None


def depends_on(files: Listing, folder: str) -> set[str]:
    manifest = _package_json(files, folder)
    return {*table_at(manifest, "dependencies"), *table_at(manifest, "devDependencies")}


def newer_node(files: Listing, chosen: list[str]) -> int | None:
    """The oldest major version that suits those folders, if the image's is too old."""
    needed = [22 for folder in chosen if re.match(r"pnpm@11\b", _node_manager(files, folder).package)]
    for folder in chosen:
        wanted = at(files.parsed(folder, "package.json"), "engines", "node")
        if isinstance(wanted, str):
            lowest = (re.match(r"[\^~>= v]*([0-9]{1,3})\b", each) for each in wanted.split("||"))
            needed.append(min(int(each[1]) if each else 0 for each in lowest))
    return max((each for each in needed if each > _IMAGE_NODE), default=None)


def _is_member(files: Listing, folder: str, outer: str) -> bool:
    listed = at(files.parsed(outer, "package.json"), "workspaces")
    for_pnpm = at(files.parsed(outer, "pnpm-workspace.yaml"), "packages")
    globs = items(at(listed, "packages") or listed) + items(for_pnpm)
    parts, is_member = folder.removeprefix(outer).lstrip("/").split("/"), False
    for glob in (each for each in globs if isinstance(each, str)):
        words = os.path.normpath(glob.removeprefix("!")).split("/")
        fits = len(words) == len(parts) or ("**" in words and len(words) <= len(parts) + 1)
        if fits and all(map(fnmatch.fnmatchcase, parts, words)):
            is_member = not glob.startswith("!")
    return is_member


def _named(files: Listing, folder: str) -> tuple[str, str] | None:
    manifest = files.parsed(folder, "package.json")
    engines = items(at(manifest, "devEngines", "packageManager"))
    texts = [at(manifest, "packageManager"), *(f"{at(e, 'name')}@{at(e, 'version')}" for e in engines)]
    found = next(filter(None, (_NAMED.match(each) for each in texts if isinstance(each, str))), None)
    return (found[1], found[2] or "") if found else None


def _node_manager(files: Listing, folder: str) -> _Manager:
    own, locked = _named(files, folder), _NODE_LOCKS.get(files.first(folder, *_NODE_LOCKS) or "")
    inherited = (found for each in above(folder) if (found := _named(files, each)) and found[0] == locked)
    usual = locked or ("pnpm" if files.first(folder, "pnpm-workspace.yaml") else "npm")
    name, version = own or next(inherited, (usual, ""))
    lock = files.first(folder, *(each for each in _NODE_LOCKS if _NODE_LOCKS[each] == name))
    version = version or _version_for(name, files.head(folder, lock) if lock else "")
    kind, package = name, f"{name}@{version}" if version else "" if name == "npm" else name
    if name == "yarn":
        own_copy = str(at(files.parsed(folder, ".yarnrc.yml"), "yarnPath") or "")
        is_later = int(version.split(".")[0].split("-")[0]) > 1
        if own_copy:  # Yarn 1 runs it. It may be Yarn 1 itself, which ignores --immutable.
            is_later, package = not re.search(r"yarn-1\.", own_copy), "yarn@1"
        elif is_later:
            package = f"@yarnpkg/cli-dist@{version}"
        kind = "berry" if is_later else name
    return _Manager(name, package, _INSTALL[kind][lock is None])


def _version_for(name: str, lock: str) -> str:
    if name == "yarn":
        found = re.search(r"^__metadata:\s+version: ([0-9]+)", lock, re.MULTILINE)
        return _YARN_FOR.get(found[1], "4") if found else "1"
    found = re.search(r"^lockfileVersion: ['\"]?([0-9.]+)", lock, re.MULTILINE)
    return _PNPM_FOR.get(found[1], "") if found and name == "pnpm" else ""


# The ports that a project's programs are likely to listen on.

COMPOSE_FILES = [
    f"{stem}{layer}.{ending}"
    for stem in ("compose", "docker-compose")
    for layer in ("", ".override")
    for ending in ("yaml", "yml")
]
_SERVERS = {
    "next": 3000,
    "nuxt": 3000,
    "astro": 4321,
    "react-scripts": 3000,
    "@angular/cli": 4200,
}
_VITE_PORT = 5173
_VITE_CONFIGS = [f"vite.config.{ending}" for ending in ("js", "mjs", "ts", "cjs", "mts", "cts")]
# The words that may come before the program in a script's command.
_LAUNCHER = re.compile(r"\w+=.*|-.*|npx|bunx?|pnpm|yarn|exec|(cross-|dot)?env|concurrently")
# A brace, or the key `port` with the first number in its value, as in `port: Number(env.PORT) || 3000`.
_BRACE_OR_PORT = re.compile(r"[{}]|\bport\b[^,{}\n]{1,100}?\b([0-9]{2,5})\b")
_DEFAULT = re.compile(r"\$\{\w+:?-([^{}$]*)\}")
_NUMBERS = re.compile(r"([0-9]{1,5})(?:-([0-9]{1,5}))?")
_MAX_FILES, _MAX_ITEMS, _MAX_RANGE, _MAX_ENTRY = 20, 200, 10, 200


def likely_ports(files: Listing, container: str | None) -> list[int]:
    """`container` is the path of its devcontainer.json."""
    found = {*_of_servers(files), *_of_compose(files)}
    config = files.parsed("", container) if container else None
    for entry in (*items(at(config, "forwardPorts")), *items(at(config, "appPort"))):
        # The container's side, since a published port leads there.
        found.update(_numbers(_plain(entry).rpartition(":")[2].removesuffix("/tcp")))
    return sorted(port for port in found if 1024 <= port < 65536)


def _of_servers(files: Listing) -> Iterator[int]:
    for folder in files.folders:
        script = _plain(at(_package_json(files, folder), "scripts", "dev"))
        flag = re.search(r" (?:--port|-p)[= ]([0-9]{4,5})\b", script)
        for name in depends_on(files, folder) & _SERVERS.keys():
            yield int(flag[1]) if flag else _SERVERS[name]
        for arguments in _vite_servers(files, folder):
            yield from _numbers(_vite_port(files, folder, arguments))
        if files.first(folder, "manage.py", "artisan"):
            yield 8000


def _vite_servers(files: Listing, folder: str) -> list[str]:
    """The arguments of each command that starts Vite's server. Many libraries only build or test with it."""
    found = []
    for script in list(table_at(_package_json(files, folder), "scripts").values())[:_MAX_ITEMS]:
        for command in re.split(r"""[;&|()"']| -- """, str(script))[:_MAX_FILES]:
            program, *arguments = list(itertools.dropwhile(_LAUNCHER.fullmatch, command.split())) or [""]
            if program == "vite" and not {"build", "preview", "optimize", "--version"} & set(arguments):
                found.append(" ".join(arguments))
    return found[:_MAX_FILES]


def _vite_port(files: Listing, folder: str, arguments: str) -> str | int:
    if flag := re.search(r"--port[= ](\S+)", arguments):
        return flag[1]
    chosen = re.search(r"(?:--config|-c)[= ](?:\./)?(\S+)", arguments)
    name = files.first(folder, chosen[1]) if chosen else files.first(folder, *_VITE_CONFIGS)
    code = re.sub(r"(?<!\S)//.*", "", files.text(folder, name)) if name else ""
    depth = 0
    if server := re.search(r"\bserver:\s*(?=\{)", code):
        # The tables inside it, such as `hmr`, have ports of their own.
        for token in _BRACE_OR_PORT.finditer(code, server.end()):
            if token[1] and depth == 1:
                return token[1]
            depth += {"{": 1, "}": -1}.get(token[0], 0)
            if not depth:
                break
    return _VITE_PORT


def _of_compose(files: Listing) -> Iterator[int]:
    names = [name for name in COMPOSE_FILES if files.first("", name)]
    for name in itertools.islice(names, _MAX_FILES):  # what a file includes joins the list
        contents = files.parsed("", name)
        for each in items(at(contents, "include"))[:_MAX_FILES]:
            paths = items(at(each, "path") or each)[:_MAX_FILES]
            names += [os.path.join(os.path.dirname(name), path) for path in paths if isinstance(path, str)]
        for service in list(table_at(contents, "services").values())[:_MAX_ITEMS]:
            lists = (at(each, "ports") for each in (service, *items(at(service, "<<"))[:_MAX_ITEMS]))
            for entry in items(next(filter(None, lists), None))[:_MAX_ITEMS]:
                yield from _published(entry)


def _published(entry: Any) -> range:
    """The machine's side of an entry. Only TCP can be published."""
    if isinstance(entry, dict):
        return _numbers(None if entry.get("protocol") == "udp" else entry.get("published"))
    text = _plain(entry)
    return _numbers(None if text.endswith("/udp") else text.rpartition(":")[0].rpartition(":")[2])


def _plain(value: Any) -> str:
    """With each variable's default in its place."""
    return _DEFAULT.sub(r"\1", str(value)[:_MAX_ENTRY]) if isinstance(value, str | int) else ""


def _numbers(value: Any) -> range:
    found = _NUMBERS.fullmatch(_plain(value))
    return range(int(found[1]), int(found[2] or found[1]) + 1)[:_MAX_RANGE] if found else range(0)


# The commands that fill a project's .venv, with its own manager, and leave its files alone.

# By the file that shows it: the manager, and its command. Of several, the first counts.
_PYTHON_LOCKS = {
    "uv.lock": ("uv", "uv sync --frozen"),
    "poetry.lock": ("poetry", "poetry install"),
    # With the versions of its dependencies that it was released with.
    "pdm.lock": ("pdm[locked]", "pdm sync"),
    "Pipfile.lock": ("pipenv", "PIPENV_VENV_IN_PROJECT=1 pipenv sync --dev"),
}
_PIPFILE = ("pipenv", "PIPENV_VENV_IN_PROJECT=1 pipenv install --dev --skip-lock")
# With pip in it, so that a later `pip install` goes there too.
_NEW_VENV = "uv venv --seed --allow-existing"
_FOR_TESTS = ("dev", "test", "tests", "testing")
_REQUIREMENTS_FOR_TESTS = [
    form.format(word)
    for word in (*_FOR_TESTS, "local", "development")
    for form in ("requirements-{}.txt", "requirements_{}.txt", "{}-requirements.txt", "requirements/{}.txt")
]
# Earlier ones do not run on the image's Python, and this one reads their lock files.
_OLDEST_POETRY = (1, 8, 5)
# Common drivers that come only as source, and what their build needs.
_HEADERS = {"psycopg2": "libpq-dev", "psycopg-c": "libpq-dev", "mysqlclient": "default-libmysqlclient-dev"}
_DRIVER = re.compile(rf"""(?:^|["'])({"|".join(_HEADERS)})(?![\w-])""", re.MULTILINE)
_RANGE = re.compile(r"(?:[<>=!~]{1,2} ?[0-9][0-9.*]{0,20},? ?){1,4}")


def python_folders(files: Listing) -> list[str]:
    """Those that need an environment of their own."""
    found: list[str] = []
    for folder in files.folders:
        is_inside = any(each in found for each in above(folder))
        # Its requirements suit the Python and the libraries of its own image.
        is_service = folder and files.first(folder, "Dockerfile") and files.first("", *COMPOSE_FILES)
        has_own = not is_inside and not is_service and _python_manager(files, folder).command
        if has_own or files.first(folder, *_PYTHON_LOCKS):
            found.append(folder)
    return found


def python_commands(files: Listing, chosen: list[str]) -> list[str]:
    tools: dict[str, list[str]] = {}
    installs = []
    for folder in chosen:
        name, package, command = _python_manager(files, folder)
        if package:
            settings = ["poetry config virtualenvs.in-project true"] if name == "poetry" else []
            tools.setdefault(name, [f"uv tool install {shlex.quote(package)}", *settings])
        installs.append(run_in(folder, command))
    return [command for each in tools.values() for command in each] + installs


def python_packages(files: Listing, chosen: list[str]) -> list[str]:
    """From Debian."""
    names = ("requirements.txt", "requirements/base.txt", "pyproject.toml", "Pipfile")
    text = "\n".join(files.text(folder, name) for folder in chosen for name in names)
    named = set(_DRIVER.findall(text))
    return [package for driver, package in _HEADERS.items() if driver in named]


def _range(value: Any) -> str:
    text = f"=={value}" if isinstance(value, str) and value[:1].isdigit() else value
    return text if isinstance(text, str) and _RANGE.fullmatch(text) else ""


def _python_manager(files: Listing, folder: str) -> _Manager:
    """Its command is empty if the folder has nothing to install."""
    if found := files.first(folder, *_PYTHON_LOCKS, "Pipfile"):
        name, command = _PYTHON_LOCKS.get(found, _PIPFILE)
    else:  # the other managers would write a lock file
        words = _arguments(files, folder)
        name, command = "uv", f"{_NEW_VENV} && uv pip install {shlex.join(words)}" if words else ""
    settings, wanted = at(files.parsed(folder, "pyproject.toml"), "tool"), ""
    if name == "poetry":
        header = re.search(r"by Poetry (\d{1,3})\.(\d{1,3})\.(\d{1,3}) ", files.head(folder, "poetry.lock"))
        writer = header and ".".join(map(str, max(tuple(map(int, header.groups())), _OLDEST_POETRY)))
        wanted = _range(at(settings, "poetry", "requires-poetry")) or _range(writer)
    elif name == "uv":
        own = at(files.parsed(folder, "uv.toml"), "required-version")
        wanted = _range(own or at(settings, "uv", "required-version"))
    return _Manager(name, name + wanted if wanted or name != "uv" else "", command)


def _arguments(files: Listing, folder: str) -> list[str]:
    if files.first(folder, "pylock.toml"):
        return ["-r", "pylock.toml"]
    lists = files.first(folder, "requirements.txt"), files.first(folder, *_REQUIREMENTS_FOR_TESTS)
    words = [word for name in lists if name for word in ("-r", name)]
    manifest = files.parsed(folder, "pyproject.toml")
    project, tool = at(manifest, "project"), at(manifest, "tool")
    extra = _for_tests(at(project, "optional-dependencies"))
    is_package = files.first(folder, "setup.py") or at(manifest, "build-system")
    if is_package and False not in (at(tool, "poetry", "package-mode"), at(tool, "uv", "package")):
        words += ["-e", f".[{extra}]" if extra else "."]
    elif project:
        words += ["-r", "pyproject.toml", *(["--extra", extra] if extra else [])]
    if group := _for_tests(at(manifest, "dependency-groups")):
        words += ["--group", group]
    return words


def _for_tests(table: Any) -> str | None:
    return next((name for name in _FOR_TESTS if at(table, name)), None)


# The lines of a project's .worktreeinclude that `sbx init` offers for `include`.
# Other tools copy what that file lists into each new worktree, so it mostly lists secrets. A line that is
# wrongly left out costs one `sbx include add`, and one that is wrongly offered leaks. So doubt leaves it out.

_INCLUDE_FILE = ".worktreeinclude"
# What is offered has to fit into sbx.toml.
_MAX_INCLUDE_FILE = 16 * 1024
_DOUBTFUL = re.compile(
    r"""secret | credential | passw | private | vault | kubeconfig | wp-config | service.?account | adminsdk
    | google.?service | appsettings | database\.ya?ml | gradle\.properties | api.?key
    | (?<![a-z])(env|vars|keys?|tokens?|o?auth|certs?|creds|cookies?|dumps?|backups?)(?![a-z])
    | (?<![a-z])(local|override)(?![a-z])(?!\.md$)
    | \.(tfstate|tfvars|terraform|sqlite|ovpn|mcp\.json) | \.(db|sql|gpg|asc|age|har)$
    | ^\.(aws|azure|ssh|gnupg|kube|docker|config|vercel|netlify|wrangler|direnv|bundle|git|\w+rc(\.\w+)?)$""",
    re.VERBOSE | re.IGNORECASE,
)
# A wildcard that matches one of these would match the secret that is made tomorrow.
_TYPICAL = (".env", ".env.local", ".dev.vars", "terraform.tfstate", "secrets.json", "secrets.yaml", "a.key")


def _offered_includes(root: Path) -> list[str]:
    """The globs, in the file's order. The user is told of those that are left out."""
    try:
        globs = _include_globs(root)
    except SbxError as error:
        events.warn(f"{_INCLUDE_FILE} is passed over: {error.message}; {error.hint}")
        return []
    present = _doubtful_files(str(root)) if globs else []
    # An exception only takes away, and leaving it out would widen the lines before it.
    kept = [glob for glob in globs if glob.startswith("!") or _is_harmless(glob, present)]
    if left := [one_line(glob) for glob in globs if glob not in kept]:
        events.notice(
            f"Left out of `include`, as they may name secrets or installed packages: {some(left)}. "
            "Add those that the sandbox may have."
        )
    return list(itertools.dropwhile(lambda glob: glob.startswith("!"), kept))


def _include_globs(root: Path) -> list[str]:
    path = root / _INCLUDE_FILE
    if not os.path.lexists(path):
        return []
    if (data := nofollow.read(f"{os.path.realpath(root)}/{_INCLUDE_FILE}", _MAX_INCLUDE_FILE)) is None:
        raise SbxError("it is not a regular file of at most 16K", "write `include` in sbx.toml yourself")
    globs = []
    for number, line in enumerate(decode(data, path).splitlines(), 1):
        line = re.sub(r"(?<!\\)\s+$", "", line)
        if not line or line.startswith("#"):
            continue
        try:
            if not line.isprintable():
                raise UsageError("it holds a character that cannot be printed", "write one glob on each line")
            globs.append(normal_glob(line, str(root)))
        except UsageError as error:
            raise SbxError(f"line {number}: {error.message}", error.hint) from None
    return globs


def _is_doubtful(path: str) -> bool:
    return any(named_like_a_secret(name) or _DOUBTFUL.search(name) for name in path.split("/"))


def _doubtful_files(root: str) -> list[str]:
    listed = (entry for _, entries in scan.walk(root) for entry in entries or ())
    return [
        entry.path[len(root) + 1 :] + ("/" if scan.is_folder(entry) else "")
        for entry in listed
        if entry.name != ".git" and _is_doubtful(entry.name)
    ]


def _is_harmless(glob: str, present: list[str]) -> bool:
    plain = re.sub(r"[*?\[\]\\]", "", glob).strip()
    if _is_doubtful(plain) or scan.DEPENDENCIES.intersection(plain.split("/")):
        return False
    matches = pathspec.GitIgnoreSpec.from_lines([glob]).match_file
    return not any(map(matches, (*_TYPICAL, *present)))


# The file itself.

_AGENTS = {
    "claude": ("CLAUDE.md", ".claude"),
    "gemini": ("GEMINI.md", ".gemini"),
    "opencode": ("opencode.json", ".opencode"),
    "codex": (".codex", "AGENTS.md"),
    "copilot": (".github/copilot-instructions.md",),
}
# Besides Node and Python: the files that show a language, and its Debian packages.
_TOOLCHAINS = [
    (["go.mod"], ["golang-go"]),
    (["Cargo.toml"], ["cargo"]),
    (["Gemfile"], ["ruby-dev", "ruby-bundler"]),
    (["pom.xml"], ["default-jdk-headless", "maven"]),
    (["build.gradle", "build.gradle.kts"], ["default-jdk-headless"]),
    (["composer.json"], ["composer"]),
    (["CMakeLists.txt"], ["cmake"]),
]
# For each language.
_MAX_FOLDERS = 12
# The files that name a version of one tool, and those in which mise finds any tool's.
_VERSION_FILES = {
    "node": (".nvmrc", ".node-version"),
    "python": (".python-version",),
    "rust": ("rust-toolchain.toml",),
    "go": (".go-version",),
}
_TOOL_LISTS = (".tool-versions", "mise.toml", ".mise.toml", ".config/mise.toml")
# By the Debian package that they take the place of, the names that those lists have for a tool.
_LISTED_AS = {"golang-go": "go|golang", "cargo": "rust"}
_SENSITIVE = ("*.tfstate", "*.tfvars", "*.sqlite3", "*.kdbx", "secrets", "secrets.*")


def generate(root: Path, agent: str | None, *, shares_dependencies: bool) -> str:
    def has(name: str) -> bool:
        return os.path.lexists(root / name)

    files = Listing(root)
    agent = agent or next((name for name, signs in _AGENTS.items() if any(map(has, signs))), None)
    containers = devcontainer.candidates(root)
    container = containers[0] if containers else None
    # A container has its own toolchains and set-up.
    manager, managed = ([], set[str]()) if container else _version_manager(files)
    packages, setup, filled = ([], [], []) if container else _dependencies(files)
    packages, setup = [name for name in packages if name not in managed], manager + setup
    # Those folders are the host's own if dependency folders are shared.
    replaced = [folder for folder in filled if shares_dependencies and has(folder)]
    hide = [pattern for pattern in _SENSITIVE if any(root.glob(pattern))]
    large = any(map(has, (*COMPOSE_FILES, "Cargo.toml", "pom.xml", "build.gradle", "build.gradle.kts")))
    setup_note = f"in mount mode this would replace your {replaced[0]}" if replaced else "once, in the guest"
    sections = [
        [
            _line("agent", agent, "claude", "what `sbx run` starts"),
            _line("workspace", "sync", "sync", '"clone" keeps the agent off your files until `sbx pull`'),
            _line("devcontainer", len(containers) == 1, True, "run programs in it") if container else "",
            _line("cpus", None, 2),
            _line("memory", "8G" if large else None, "4G"),
            _line("disk", None, "40G"),
        ],
        [
            _line("allow", None, ["api.example.com"], "besides package registries and the agent's model"),
            _line("preset", ["packages", "toolchains"], None) if manager else "",
            _line("secret", None, ["github"], "names from `sbx secret ls`; never a value"),
            _line("mcp", None, ["files"], "names from `sbx mcp ls`"),
            _line("publish", likely_ports(files, container), [3000], "on the host's loopback"),
            _line("hide", hide, ["*.sqlite3"], "besides untracked .env and key files"),
            _line("include", _offered_includes(root), ["fixtures/"], "synced even if git ignores it"),
            _line("guest_only", None, ["build"], "besides node_modules, .venv and target"),
        ],
        [
            _line("packages", packages, ["postgresql-client"], "from Debian"),
            _line("setup", None if replaced else setup, setup or ["make deps"], setup_note),
            _line("start", None, ["docker compose up -d"], "at each boot"),
        ],
    ]
    heading = "# This project's sandbox. Keys are spelled as the flags of `sbx run` are.\n"
    heading += "# The file takes effect after `sbx trust`, and again after each change.\n"
    return "\n".join([heading, *("".join(lines) for lines in sections)])


def _line(key: str, value: object, example: object, note: str = "") -> str:
    """The setting, or else a commented-out example. That must fit on one line, and tomli-w breaks lists."""
    text = tomli_w.dumps({key: value}) if value else f"# {key} = {json.dumps(example)}\n"
    first, _, rest = text.partition("\n")
    return f"{first:<35}  # {note}\n{rest}" if note else text


def _dependencies(files: Listing) -> tuple[list[str], list[str], list[str]]:
    """Debian's packages, the commands, and the folders in the project that those fill."""
    for_node, for_python = _few(node_folders(files)), _few(python_folders(files))
    setup = node_commands(files, for_node) + python_commands(files, for_python)
    if modules := _few(_outermost(files, "go.mod")):
        setup += ["go env -w GOTOOLCHAIN=auto", *(run_in(each, "go mod download") for each in modules)]
    # Without a lock file, Cargo would write one.
    setup += [run_in(each, "cargo fetch --locked") for each in _few(_outermost(files, "Cargo.lock"))]
    packages = [name for signs, names in _TOOLCHAINS if _outermost(files, *signs) for name in names]
    packages += python_packages(files, for_python)
    filled = [os.path.join(each, "node_modules") for each in for_node]
    filled += [os.path.join(each, ".venv") for each in for_python]
    return list(dict.fromkeys(packages)), setup, filled


def _outermost(files: Listing, *names: str) -> list[str]:
    found = {folder: None for folder in files.folders if files.first(folder, *names)}
    return [folder for folder in found if not any(each in found for each in above(folder))]


def _few(folders: list[str]) -> list[str]:
    if rest := folders[_MAX_FOLDERS:]:
        events.warn(f"`setup` installs nothing in {some(rest)}; add the commands that you need")
    return folders[:_MAX_FOLDERS]


def _version_manager(files: Listing) -> tuple[list[str], set[str]]:
    """The commands that install the versions which the project names, and the packages that this saves."""
    pinned = [tool for tool, names in _VERSION_FILES.items() if files.first("", *names)]
    lists = "\n".join(files.text("", name) for name in _TOOL_LISTS)
    named = "\n".join([lists, *(f"{tool} " for tool in pinned)])

    def is_named(words: str) -> bool:
        return bool(re.search(rf"""^[ \t]*["']?({words})["'\s=]""", named, re.M))

    newer = None if is_named("node|nodejs") else newer_node(files, node_folders(files)[:_MAX_FOLDERS])
    if not (named.strip() or newer):
        return [], set()
    commands = ["npm install -g @jdxcode/mise-linux-$(node -p process.arch)"]
    if pinned:
        commands.append(f"mise settings set idiomatic_version_file_enable_tools {','.join(pinned)}")
    # The project's file can run commands, which is no risk in the guest.
    commands += ["mise settings set trusted_config_paths /", "mise install"]
    if newer:
        commands.append(f"mise use --global node@{newer}")
    return commands, {package for package, words in _LISTED_AS.items() if is_named(words)}
