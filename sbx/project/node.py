"""The commands that install a project's Node packages, with its own manager, and leave its files alone."""

import fnmatch
import os
import re
from typing import NamedTuple

from sbx.project.listing import Listing, above, at, items, run_in

# Of several, the first counts, unless package.json names a manager.
_LOCKS = {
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
    # What npm installs to get it. Empty for the npm that is there.
    package: str
    command: str


def folders(files: Listing) -> list[str]:
    """Those that need an install of their own."""
    found: list[str] = []
    for folder in (each for each in files.folders if files.first(each, "package.json")):
        outer = [each for each in above(folder) if each in found]
        covered = any(files.first(each, *_LOCKS) and _is_member(files, folder, each) for each in outer)
        if not outer or (files.first(folder, *_LOCKS) and not covered):
            found.append(folder)
    return found


def commands(files: Listing, chosen: list[str]) -> list[str]:
    installed: dict[str, str] = {}
    found = []
    for folder in chosen:
        name, package, command = _manager(files, folder)
        if name == "npm" and any(
            _is_member(files, inner, outer)
            for inner in chosen
            for outer in above(inner)
            if folder in (inner, outer)
        ):
            command += " --workspaces=false"  # or npm would pass over the members' own lock files
        if package and installed.setdefault(name, package) != package:
            command = f"npx --yes --package {package} {command}"
        found.append(run_in(folder, " ".join([*_variables(files, folder), command])))
    # The project is a mount of its own, so pnpm would keep its store there, and that would reach the host.
    store = ["pnpm config set --global store-dir ~/.local/share/pnpm/store"] * ("pnpm" in installed)
    return [f"npm install -g {package}" for package in installed.values()] + store + found


def depends_on(files: Listing, folder: str) -> set[str]:
    manifest = files.parsed(folder, "package.json") if files.first(folder, "package.json") else None
    tables = (at(manifest, kind) for kind in ("dependencies", "devDependencies"))
    return {name for table in tables if isinstance(table, dict) for name in table}


def _variables(files: Listing, folder: str) -> list[str]:
    inside = (each for each in files.folders if folder in (each, *above(each)))
    names = {name for each in inside for name in depends_on(files, each)}
    return [variable for name, variable in _WITHOUT_BROWSER.items() if name in names]


def newer_node(files: Listing, chosen: list[str]) -> int | None:
    """The oldest major version that suits those folders, if the image's is too old."""
    needed = [22 for folder in chosen if re.match(r"pnpm@11\b", _manager(files, folder).package)]
    for folder in chosen:
        wanted = at(files.parsed(folder, "package.json"), "engines", "node")
        if isinstance(wanted, str):
            lowest = (re.match(r"[\^~>= v]*([0-9]{1,3})\b", each) for each in wanted.split("||"))
            needed.append(min(int(each[1]) if each else 0 for each in lowest))
    return max((each for each in needed if each > _IMAGE_NODE), default=None)


def _is_member(files: Listing, folder: str, outer: str) -> bool:
    listed = at(files.parsed(outer, "package.json"), "workspaces")
    globs = items(at(listed, "packages") or listed)
    globs += items(at(files.parsed(outer, "pnpm-workspace.yaml"), "packages"))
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


def _manager(files: Listing, folder: str) -> _Manager:
    own, locked = _named(files, folder), _LOCKS.get(files.first(folder, *_LOCKS) or "")
    inherited = (found for each in above(folder) if (found := _named(files, each)) and found[0] == locked)
    usual = locked or ("pnpm" if files.first(folder, "pnpm-workspace.yaml") else "npm")
    name, version = own or next(inherited, (usual, ""))
    lock = files.first(folder, *(each for each in _LOCKS if _LOCKS[each] == name))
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
