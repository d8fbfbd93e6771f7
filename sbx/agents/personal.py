"""Reading the user's own set-up of an agent on the host: files to copy, and settings that choose a provider.

Only what a profile names is used, so a key elsewhere in those files never is. The copies leave out whatever
looks like a credential, and whatever a guest could have written or redirected.
"""

import io
import os
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from sbx.agents import settings_file
from sbx.agents.profile import Personal, Profile
from sbx.agents.settings_file import Keys
from sbx.base.errors import SbxError
from sbx.base.text import one_line
from sbx.config import formats
from sbx.secrets.bindings import split_headers

MAX_FILE = 1 << 20
MAX_TOTAL = 32 << 20
MAX_ENTRIES = 5000
MAX_DEPTH = 32
# Claude Code keeps its history beside its variables.
_MAX_SETTINGS_FILE = 32 << 20

_CLUTTER = ("node_modules", "__pycache__", "venv")
_SECRET_NAME = re.compile(
    r"id_(rsa|dsa|ecdsa|ed25519).*|.*\.(pem|key|p12|pfx|kdbx|env)|history\..*|credentials"
    r"|(.*[._-])?(auth|credentials?|creds|secrets?|tokens?)\.(json|toml|ya?ml|txt|ini)",
    re.IGNORECASE,
)
_SECRET_TEXT = re.compile(
    rb"-----BEGIN [A-Z ]*PRIVATE KEY"
    rb"|\b(?:sk-(?:ant-|proj-|or-)?|gh[pousr]_|github_pat_|glpat-|xox[abp]-|AIza|hf_)"
    rb"(?=[\w-]{0,200}[0-9])(?=[\w-]{0,200}[A-Z])[\w-]{20}|\bAKIA[0-9A-Z]{16}\b"
)


class PersonalFiles:
    """Paths are as they will be in the guest, below the home folder."""

    def __init__(self, personal: Personal, folder: Path, guest_writable: Sequence[Path]) -> None:
        self.files: dict[str, tuple[bytes, bool]] = {}  # the contents, and whether it is executable
        self.settings: dict[str, dict[Keys, Any]] = {}
        self.left_out: list[str] = []
        self._writable = guest_writable
        self._entries = self._total = 0
        top = self._resolve(folder) if os.path.lexists(folder) else None
        if top is None:
            return
        self._inside = [top, *top.parents]
        for name in personal.copy:
            self._take(top / name, f"{personal.folder}/{name}", top, free_links=2)
        for name, allowed in personal.settings.items():
            self._take_settings(top / name, f"{personal.folder}/{name}", allowed)

    def _leave_out(self, path: Path, why: str) -> None:
        self.left_out.append(f"{path}: {why}")

    def _resolve(self, path: Path) -> Path | None:
        """Follow links one at a time, and never through a folder that a guest can write."""
        here, rest, links = Path("/"), list(path.parts[1:]), 0
        while rest and links < 40:
            step = rest.pop(0)
            here = here.parent if step == ".." else here / step
            if any(here.is_relative_to(folder) for folder in self._writable):
                self._leave_out(path, "a sandbox can write there")
                return None
            if os.path.islink(here):
                here, rest, links = Path("/"), [*(here.parent / here.readlink()).parts[1:], *rest], links + 1
        return None if rest else here

    def _take(self, path: Path, name: str, fence: Path, free_links: int) -> None:
        """A listed entry, or a direct child of one, may link anywhere: the user made that link.

        Anything deeper may be a third party's download, so its links must stay inside `fence`.
        """
        if self._entries > MAX_ENTRIES or not os.path.lexists(path):
            return
        self._entries += 1
        if self._entries > MAX_ENTRIES:
            self._leave_out(path, f"this and the rest are past the limit of {MAX_ENTRIES} files")
            return
        real = self._resolve(path)
        if real is None:
            return
        if not free_links and not real.is_relative_to(fence):
            self._leave_out(path, "it is a link that leads out of its folder")
        elif not os.path.isdir(real):
            data = self._read(path, real)
            if data and _SECRET_TEXT.search(data):
                self._leave_out(path, "it seems to hold a key")
            elif data is not None:
                self._total += len(data)
                self.files[name] = (data, os.access(real, os.X_OK))
        elif real not in self._inside and name.count("/") < MAX_DEPTH:
            self._inside.append(real)
            below = max(free_links - 1, 0) if real == path else 0
            for child in self._children(real):
                self._take(real / child, f"{name}/{child}", real if free_links else fence, below)
            self._inside.pop()

    def _children(self, folder: Path) -> list[str]:
        try:
            names = os.listdir(folder)
        except OSError as error:
            self._leave_out(folder, str(error.strerror))
            return []
        return sorted(
            name for name in names if name[0] != "." and name not in _CLUTTER and name.isprintable()
        )

    def _read(self, path: Path, real: Path) -> bytes | None:
        if not os.path.isfile(real):
            return None
        if any(_SECRET_NAME.fullmatch(each.name.lstrip(".")) for each in (path, real)) or real.name == ".env":
            self._leave_out(path, "its name is that of a credential or a history")
            return None
        try:
            with real.open("rb") as file:
                data = file.read(MAX_FILE + 1)
        except OSError as error:
            self._leave_out(path, str(error.strerror))
            return None
        if len(data) > MAX_FILE or self._total + len(data) > MAX_TOTAL:
            self._leave_out(path, "it is too large")
            return None
        return data

    def _take_settings(self, path: Path, name: str, allowed: list[str]) -> None:
        real = self._resolve(path) if os.path.lexists(path) else None
        data = self._read(path, real) if real else None
        try:
            table = settings_file.parse(name, data or b"")
        except (ValueError, RecursionError):
            self._leave_out(path, "it cannot be parsed")
            return
        prefixes = [tuple(each.split(".")) for each in allowed]
        taken = self.settings[name] = {}
        for keys, value in settings_file.leaves(table):
            if value == {} or not any(keys[: len(prefix)] == prefix for prefix in prefixes):
                continue
            if _SECRET_TEXT.search(ascii((keys, value)).encode()):
                self._leave_out(path, f"{keys[0]} seems to hold a key")
            else:
                taken[keys] = value


def host_folder(personal: Personal) -> Path:
    moved = os.environ.get(personal.variable or "", "")
    if os.path.isabs(moved):
        return Path(moved)
    settings = os.environ.get("XDG_CONFIG_HOME", "")
    if personal.folder.startswith(".config/") and os.path.isabs(settings):
        return Path(settings, personal.folder.removeprefix(".config/"))
    return Path.home() / personal.folder


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, each) for each in patterns)


class HostSettings:
    """The settings that an agent would run with on the host, in its own order.

    Without `with_files`, only the environment counts. With `project`, so do that project's files.
    """

    def __init__(self, agent: Profile, project: Path | None = None, *, with_files: bool = True) -> None:
        self._agent = agent
        self._folder = host_folder(agent.personal) if agent.personal else Path.home()
        self._with_files = with_files
        self.variables: dict[str, str] = {}
        # By variable, the file that sets it.
        self.files: dict[str, Path] = {}
        order: list[str | Path] = [*agent.provider.order]
        at = next((index for index, each in enumerate(order) if os.path.isabs(each)), len(order))
        order[at:at] = [project / each for each in agent.provider.project_files] if project else []
        for each in order:
            if each == "shell":
                self._take(dict(os.environ), None)
            elif with_files:
                for path in self._expand(each):
                    table = self._read(path)
                    self._take(table if path.name == ".env" else table.get("env"), path)

    def _expand(self, name: str | Path) -> list[Path]:
        personal = self._agent.personal
        if personal and str(name).startswith("~/"):  # beside the personal folder, or in it if that was moved
            is_moved = os.path.isabs(os.environ.get(personal.variable or "", ""))
            name = (self._folder if is_moved else Path.home()) / str(name)[2:]
        path = self._folder / name
        return sorted(path.parent.glob(path.name)) if "*" in path.name else [path]

    def _take(self, table: Any, path: Path | None) -> None:
        for name, value in table.items() if isinstance(table, dict) else ():
            self.variables[name] = "" if value is None else str(value).strip()
            self.files.pop(name, None)
            if path:
                self.files[name] = path

    def get(self, name: str) -> str:
        return self.variables.get(name, "")

    def matching(self, patterns: Sequence[str]) -> dict[str, str]:
        return {name: value for name, value in self.variables.items() if value and matches(name, patterns)}

    def place(self, name: str) -> str:
        return one_line(f"{name} in {self.files[name]}" if name in self.files else f"${name}", 300)

    def headers(self) -> tuple[list[str], str | None]:
        """The user's own headers for the model: the lines that are no secret, and the rest."""
        variable = self._agent.provider.headers or ""
        return split_headers(self.get(variable), self.place(variable))

    def settings(self, file: str, keys: Iterable[str], profile: str = "") -> list[tuple[Path, str, str]]:
        """The file, key and value of each that is set. A key may hold {key} for a top-level key's value.

        `profile` is the one that the command line chooses. It stands for {profile}, also in `file`.
        """
        if not self._with_files:
            return []
        given = {"profile": profile} if profile else {}
        path = self._folder / settings_file.fill(file, given)
        leaves = settings_file.leaves(self._read(path))
        values = {".".join(map(str, each)): value for each, value in leaves if isinstance(value, str)}
        filled = [settings_file.fill(each, values | given) for each in keys]
        return [(path, each, values[each]) for each in filled if values.get(each)]

    def _read(self, path: Path) -> dict[str, Any]:
        data = b""
        try:
            if not path.is_file():
                return {}
            data = formats.read(path, _MAX_SETTINGS_FILE)
            return _parse(path, data)
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) or self._may_choose(data):
                raise SbxError(
                    f"{path} may choose a provider, and cannot be read: {one_line(str(error), 120)}",
                    "correct that file",
                ) from None
        return {}

    def _may_choose(self, data: bytes) -> bool:
        provider = self._agent.provider
        names = [key.rpartition(".")[2] for keys in provider.settings.values() for key in keys]
        words = set(re.findall(r"\w+", data.replace(b"\0", b"").decode("latin-1")))
        return any(matches(each, [*provider.variables, *names, "*base_url", "baseURL"]) for each in words)


def _parse(path: Path, data: bytes) -> dict[str, Any]:
    if path.name == ".env":
        from dotenv import dotenv_values

        formats.check_env_file(text := data.decode("utf-8-sig"))
        return dict(dotenv_values(stream=io.StringIO(text), interpolate=False))
    if path.suffix not in (".yaml", ".yml"):
        return settings_file.parse(path.name, data)
    from sbx.config import yaml

    table = yaml.loads(data.decode("utf-8-sig"))
    return table if isinstance(table, dict) else {}
