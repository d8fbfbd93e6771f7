"""A server under bubblewrap: the system's programs, its own installation, and the folders named for it."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from sbx.errors import SbxError
from sbx.mcp.placement import interpreter_of, named_paths, pointed_at, writer_of
from sbx.mcp.servers import Folder, ServerConfig
from sbx.process import find_program

HOME = "/tmp/home"

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store")
_SETTINGS = (
    "alternatives ca-certificates group hosts ld.so.cache localtime nsswitch.conf os-release passwd "
    "pki/ca-trust pki/tls/certs resolv.conf ssl/cert.pem ssl/certs ssl/openssl.cnf"
)


class Jail(NamedTuple):
    folders: list[Folder]
    network: bool


class RestrictedPaths(NamedTuple):
    """Paths in shared folders that guests may not read or write. A jailed server must not either."""

    hidden: Sequence[str] = ()
    protected: Sequence[str] = ()


def jail_of(server: ServerConfig, writable: Sequence[Path]) -> Jail | None:
    shared = pointed_at(server, writable)
    if server.url or server.jailed is False or not (server.jailed or shared):
        return None
    folders = list(server.folders)
    for path in () if server.folders else named_paths(server):
        # The whole shared folder, because a guest can turn anything inside it into a link.
        if folder := writer_of(path, writable):
            folders.append(Folder(str(folder)))
        elif os.path.isdir(path) and path in server.command:
            folders.append(Folder(os.path.realpath(path)))
    network = not shared if server.network is None else server.network
    return Jail(sorted(set(folders), key=lambda folder: folder.path), network)


def wrap(
    jail: Jail,
    command: list[str],
    search_path: str,
    restricted: RestrictedPaths,
    writable: Sequence[Path],
    handles: list[int],
) -> list[str]:
    """The command that runs `command` in the jail. It needs `handles`, which the caller closes."""
    words = [
        find_program("bwrap"),
        "--unshare-all",
        "--die-with-parent",
        "--new-session",
        "--cap-drop",
        "ALL",
    ]
    words += ["--share-net"] if jail.network else []
    words += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--dir", HOME, "--dir", "/tmp/empty"]
    for path in (*_SYSTEM, *(f"/etc/{name}" for name in _SETTINGS.split())):
        words += ["--ro-bind-try", path, path]
    for path in _outermost(_installations(command, search_path, writable)):
        if not any(Path(path).is_relative_to(folder.path) for folder in jail.folders):
            words += (
                ["--symlink", os.path.realpath(path), path]
                if os.path.islink(path)
                else ["--ro-bind", path, path]
            )

    def bind(path: str, read_only: bool) -> None:
        handles.append(_open_without_links(path))
        words.extend(["--ro-bind-fd" if read_only else "--bind-fd", str(handles[-1]), path])

    def holders(path: str | Path) -> list[Folder]:
        return [folder for folder in jail.folders if Path(path).is_relative_to(folder.path)]

    def is_writable(path: str | Path) -> bool:
        return not all(folder.read_only for folder in holders(path))

    for folder in jail.folders:
        if any(Path(folder.path).is_relative_to(path) for path in restricted.hidden):
            raise SbxError(f"{folder.path} is hidden from the sandbox", "give the server another folder")
        bind(
            folder.path, folder.read_only or any(map(Path(folder.path).is_relative_to, restricted.protected))
        )
    hidden = _outermost(path for path in restricted.hidden if holders(path) and _is_real(path))
    protected = _outermost(path for path in restricted.protected if is_writable(path) and _is_real(path))
    # Mount each parent too. A mount point cannot be renamed, so a restricted path cannot be moved away.
    parents = {parent for path in (*hidden, *protected) for parent in Path(path).parents}
    for parent in sorted(parents):
        if is_writable(parent.parent) and not any(map(parent.is_relative_to, protected)):
            bind(str(parent), holders(parent)[-1].read_only)
    for path in protected:
        bind(path, True)
    for path in hidden:
        words += (
            ["--tmpfs", path, "--remount-ro", path]
            if os.path.isdir(path)
            else ["--ro-bind", "/dev/null", path]
        )
    return [*words, "--chdir", "/tmp/empty", "--", *command]


def _is_real(path: str) -> bool:
    return os.path.exists(path) and os.path.realpath(path) == path


def _open_without_links(path: str) -> int:
    try:
        handle = os.open(path, os.O_PATH)
    except OSError as error:
        raise SbxError(f"{path}: {error.strerror}", "put the folder back, or add the server again") from None
    if os.readlink(f"/proc/self/fd/{handle}") != path:
        os.close(handle)
        raise SbxError(f"{path} has become a link to another folder", "put it back, or add the server again")
    return handle


def _outermost(paths: Iterator[str]) -> list[str]:
    kept: list[Path] = []
    for path in sorted(set(map(Path, paths))):
        if not any(map(path.is_relative_to, (*map(Path, _SYSTEM), *kept[-1:]))):
            kept.append(path)
    return list(map(str, kept))


def _installations(command: list[str], search_path: str, writable: Sequence[Path]) -> Iterator[str]:
    """What the program, its interpreter and its script need in order to run."""
    # The scripts of a movable Python environment, like uv's, start the Python beside them from a shell.
    beside = str(Path(command[0]).resolve().with_name("python"))
    for path in (*command, interpreter_of(command[0], search_path) or "", beside):
        if os.path.isabs(path) and os.path.isfile(path) and writer_of(path, writable) is None:
            while os.path.islink(path):
                yield _installation(Path(path))
                path = os.path.normpath(Path(path).parent.resolve() / os.readlink(path))
            yield from (_installation(Path(path)), _installation(Path(path).resolve()))


def _installation(file: Path) -> str:
    """A tree of npm packages, or a prefix such as a Python environment. Else the file alone."""
    if "node_modules" in file.parts:
        return str(Path(*file.parts[: file.parts.index("node_modules") + 1]))
    prefix = file.parent.parent
    is_personal = Path.home().is_relative_to(prefix) or prefix == Path.home() / ".local"
    return str(
        prefix if file.parent.name == "bin" and (prefix / "lib").is_dir() and not is_personal else file
    )
