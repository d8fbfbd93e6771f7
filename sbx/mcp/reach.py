"""Decides what a server's jail holds, and refuses a server that could not work in it."""

import os
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from sbx.errors import SbxError
from sbx.mcp.downloads import CA_VARIABLES
from sbx.mcp.placement import is_plugin, is_script, named_paths, pointed_at, writer_of
from sbx.mcp.servers import Folder, ServerConfig

SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store")
NO_JAIL = "--no-jail, in `sbx mcp add` or `sbx mcp set`, runs the server with all your rights"

_IN_EVERY_JAIL = (*SYSTEM, "/etc/ssl/certs", "/dev/null", "/dev/stdin", "/dev/stdout", "/dev/stderr")
# Other programs load code or trust from these folders too, so a server must not write there.
_SEARCH_PATH = re.compile(
    r"(PYTHON|NODE_|LD_LIBRARY_|CLASS|GEM_)?PATH|JAVA_HOME|DOTNET_ROOT|GOROOT|VIRTUAL_ENV|SSL_CERT_DIR"
)
_CONTAINER_CLIENTS = ("docker", "docker-compose", "podman", "podman-compose", "nerdctl")


class Jail(NamedTuple):
    folders: list[Folder]
    network: bool
    host_ports: Sequence[int] = ()


class Surroundings(NamedTuple):
    # What guests can write.
    writable: Sequence[Path]
    # Whether a real path is, or holds, the user's home, credentials, sockets or sbx's own files.
    is_private: Callable[[str], bool]
    # The project of the sandbox that the server is started for.
    project: Sequence[Folder] = ()
    # Those of `writable` that guests write only through a sync. A server would write past its rules.
    synced: Sequence[Path] = ()
    # Projects that this sandbox must not reach: those of other sandboxes, and its own if it has a clone.
    foreign: Sequence[Path] = ()


def jail_of(server: ServerConfig, around: Surroundings) -> Jail | None:
    if server.url or not server.jailed:
        return None
    folders = server.folders or [
        *around.project,
        *(each for each in _named_folders(server, around) if not _problem(each.path, around)),
    ]
    # Such a server may obey files that a guest wrote.
    network = not pointed_at(server, around.writable) if server.network is None else server.network
    # A path that is named twice is bound once, and read-only wins.
    by_path = {each.path: each for each in sorted(folders, key=lambda each: (each.path, each.read_only))}
    return Jail(list(by_path.values()), network, server.host_ports)


def check(server: ServerConfig, around: Surroundings) -> None:
    """Refuse what would fail in the jail without saying why, or lose its data there."""
    if server.url or not server.jailed:
        return
    if (program := Path(server.command[0]).name) in _CONTAINER_CLIENTS:
        raise SbxError(
            f"{program} cannot run in a jail: a program that starts containers can escape it", NO_JAIL
        )
    for folder in () if server.folders else _named_folders(server, around):
        if problem := _problem(folder.path, around):
            raise problem
    if not server.folders and is_for_git(server) and (jail := jail_of(server, around)):
        for project in (each.path for each in jail.folders if Path(each.path) in around.synced):
            raise SbxError(
                f"a git server could read the stashes and undone commits of {project}, which are not synced",
                "the agent has git of its own; to allow it anyway, give `sbx mcp add` or `sbx mcp set` "
                f"--jail {project}:ro (without :ro, to commit there)",
            )


def is_for_git(server: ServerConfig) -> bool:
    """By the word in its command. That of a URL to install from, such as git+https://, does not count."""
    words = (
        word for word in server.command[1:] if not os.path.isdir(word) and not re.search("://|git@", word)
    )
    return bool(
        re.search(r"(?<![a-z.])git(?![a-z])", " ".join([os.path.basename(server.command[0]), *words]))
    )


def _named_folders(server: ServerConfig, around: Surroundings) -> Iterator[Folder]:
    searched = {key: value for key, value in server.env.items() if _SEARCH_PATH.fullmatch(key)}
    rest = {key: value for key, value in server.env.items() if key not in (*searched, *CA_VARIABLES)}
    data = list(named_paths(replace(server, env=rest)))
    code = list(filter(os.path.exists, named_paths(ServerConfig(env=searched))))
    written = [Path(path).resolve() for path in data if os.path.isdir(path)]
    own = [Path(each.path) for each in around.project]
    for path in (*data, *code):
        real = os.path.realpath(path)
        # The whole shared folder, because a guest can turn anything inside it into a link.
        if shared := writer_of(path, own) or writer_of(path, around.writable):
            yield Folder(str(shared), read_only=shared in around.synced)
        elif any(Path(each).is_relative_to(top) for each in (path, real) for top in _IN_EVERY_JAIL) or (
            (outer := writer_of(path, written)) and str(outer) != real
        ):
            continue
        elif os.path.exists(real):
            if not (is_script(real) and os.path.isfile(real)):
                yield Folder(real, read_only=path in code or is_plugin(real) or not os.path.isdir(real))
        # Otherwise it is a URL's path, such as /api/v1, or a scratch file.
        elif _nearest_folder(real) not in ("/", "/tmp"):
            yield Folder(real)


def _nearest_folder(path: str) -> str:
    return str(next(filter(os.path.isdir, Path(path).parents)))


def _problem(path: str, around: Surroundings) -> SbxError | None:
    """Why a path that the server names is not put into its jail unasked."""
    is_own = any(each.path == path for each in around.project)
    if not is_own and any(map(Path(path).is_relative_to, around.foreign)):
        return SbxError(
            f"{path} is in a project that this sandbox neither syncs nor mounts",
            f"to let the server have it anyway, with its ignored files, give `sbx mcp set` --jail {path}:ro "
            "(without :ro, to write there)",
        )
    if Path(path) in around.writable:
        return None
    if not os.path.exists(path):
        return SbxError(
            f"{path} does not exist, and what the server wrote there would be lost with its jail",
            "create it if it is a folder, or name its folder with --jail DIR",
        )
    if stat.S_IFMT(os.stat(path).st_mode) not in (stat.S_IFDIR, stat.S_IFREG):
        return SbxError(f"{path} is a socket, a pipe or a device, which would lead out of a jail", NO_JAIL)
    if around.is_private(path):
        return SbxError(
            f"{path} is kept out of jails by default: it may hold your keys, or sockets that lead out",
            f"name a narrower path, or allow it with --jail {path}:ro (without :ro, to write there)",
        )
    if os.path.isfile(path) and path.endswith((".db", ".sqlite", ".sqlite3", ".duckdb")):
        return SbxError(
            f"{path} is a database, which needs files beside it",
            f"name its folder with --jail {os.path.dirname(path)}",
        )
    return None
