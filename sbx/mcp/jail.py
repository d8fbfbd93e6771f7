"""A server under bubblewrap: the system's programs, its own installation, and the folders named for it."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from sbx import distro
from sbx.errors import SbxError
from sbx.mcp import downloads
from sbx.mcp.network import resolver_settings
from sbx.mcp.placement import interpreter_of, is_plugin, is_script, named_paths, writer_of
from sbx.mcp.reach import NO_JAIL, SYSTEM, Jail, Surroundings
from sbx.mcp.servers import Folder, ServerConfig
from sbx.process import find_program, memory_file

# Not under /tmp, which a server can be given.
HOME, PACKAGES, _START, _CAS = "/.sbx/home", "/.sbx/packages", "/.sbx/empty", "/.sbx/ca"
_SETTINGS = (
    "alternatives ca-certificates crypto-policies group hosts ld.so.cache localtime nsswitch.conf os-release "
    "passwd pki/ca-trust pki/java pki/tls/cert.pem pki/tls/certs pki/tls/openssl.cnf services "
    "ssl/ca-bundle.pem ssl/cert.pem ssl/certs ssl/openssl.cnf"
)
_MANIFESTS = ("package.json", "pyproject.toml", "requirements.txt")


class RestrictedPaths(NamedTuple):
    """Paths in shared folders that guests may not read or write. A jailed server must not either."""

    hidden: Sequence[str] = ()
    protected: Sequence[str] = ()
    # By the path of a jail's folder: the folder that the server gets there instead.
    replaced: Mapping[str, str] = {}


class Contents(NamedTuple):
    """What a jail has besides its folders."""

    # The command as the user wrote it. Nothing that a package has said or made decides what is bound.
    command: list[str]
    env: Mapping[str, str]
    restricted: RestrictedPaths = RestrictedPaths()
    # Appears at PACKAGES.
    packages: Folder | None = None
    # By their paths in the jail.
    files: Mapping[str, bytes] = {}


def bubblewrap() -> str:
    if not hasattr(os, "O_PATH"):
        raise SbxError("only Linux can jail a server", NO_JAIL)
    try:
        return find_program("bwrap")
    except SbxError:
        raise SbxError(
            "bwrap is not installed, so the server cannot be jailed",
            f"{distro.install_hint('bwrap')}; {NO_JAIL}",
        ) from None


def wrap(jail: Jail, contents: Contents, around: Surroundings, handles: list[int]) -> list[str]:
    """The words that run the command after them in the jail, in the network that they are started in.

    They need `handles`, which the caller closes.
    """
    env = contents.env

    def data(content: bytes) -> str:
        handles.append(memory_file("jail"))
        os.pwrite(handles[-1], content, 0)
        return str(handles[-1])

    words = [bubblewrap(), "--unshare-all", "--unshare-user", "--share-net", "--cap-drop", "ALL"]
    words += ["--die-with-parent", "--new-session", "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
    words += ["--dir", HOME, "--dir", _START]
    for path, content in contents.files.items():
        words += ["--ro-bind-data", data(content), path]
    settings = [*(f"/etc/{name}" for name in _SETTINGS.split()), *map(str, Path("/etc").glob("java*"))]
    for path in (*SYSTEM, *settings, "/var/lib/ca-certificates"):
        words += ["--ro-bind-try", path, path]
    if jail.network:
        words += ["--ro-bind-data", data(resolver_settings()), "/etc/resolv.conf"]
    words += _programs(jail, contents.command, env, around)
    words += _folders(jail, contents.restricted, handles)
    if packages := contents.packages:
        words += ["--ro-bind" if packages.read_only else "--bind", packages.path, PACKAGES]

    inside = {"HOME": HOME, **env}
    copies: dict[str, str] = {}
    for key in filter(env.get, downloads.CA_VARIABLES):
        if env[key] not in copies:
            copies[env[key]] = f"{_CAS}/{len(copies)}.pem"
            words += ["--ro-bind-data", data(downloads.certificates(key, env[key])), copies[env[key]]]
        inside[key] = copies[env[key]]
    # Set only inside, where LD_PRELOAD and its kind do no harm, and from a file, since they hold secrets.
    variables = [word for pair in inside.items() for word in ("--setenv", *pair)]
    if any("\0" in word for word in variables):
        raise SbxError("a variable or secret of the server holds a NUL", "store it again")
    words += ["--args", data(b"".join(os.fsencode(word) + b"\0" for word in variables))]
    return [*words, "--chdir", _START, "--"]


def _programs(jail: Jail, command: list[str], env: Mapping[str, str], around: Surroundings) -> list[str]:
    """Binds what the server runs, and makes the links by which it names its folders."""
    held = [folder.path for folder in jail.folders]
    found = set(_installations(command, env, around))
    for path in named_paths(ServerConfig(command=command, env=dict(env))):
        real = Path(path).resolve()
        links = [each for each in (Path(path), *Path(path).parents) if each.is_symlink()][-1:]
        if any(map(real.is_relative_to, held)):
            found.update(str(each) for each in links if not writer_of(each.parent, around.writable))
    words = []
    for path in _outermost(found):
        if any(map(Path(path).is_relative_to, held)):
            continue
        if os.path.islink(path):
            words += ["--symlink", os.path.realpath(path), path]
        else:
            words += ["--ro-bind", path, path]
    return words


def _folders(jail: Jail, restricted: RestrictedPaths, handles: list[int]) -> list[str]:
    words: list[str] = []

    def bind(path: str, read_only: bool) -> None:
        handles.append(_open_without_links(restricted.replaced.get(path, path)))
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
    return words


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


def _outermost(paths: Iterable[str]) -> list[str]:
    kept: list[Path] = []
    for path in sorted(set(map(Path, paths))):
        if not any(map(path.is_relative_to, (*map(Path, SYSTEM), *kept[-1:]))):
            kept.append(path)
    return list(map(str, kept))


def _installations(command: list[str], env: Mapping[str, str], around: Surroundings) -> Iterator[str]:
    """What the program, its interpreter and its scripts need in order to run."""
    # uvx starts the uv beside it, and the scripts of a movable Python environment the Python beside them.
    beside = [str(Path(command[0]).resolve().with_name(name)) for name in ("python", "uv")]
    scripts = filter(is_script, named_paths(ServerConfig(command=command, env=dict(env))))
    for path in (command[0], *scripts, interpreter_of(command[0], env["PATH"]) or "", *beside):
        if os.path.isabs(path) and os.path.isfile(path) and writer_of(path, around.writable) is None:
            while os.path.islink(path):
                yield _installation(Path(path), around)
                path = os.path.normpath(Path(path).parent.resolve() / os.readlink(path))
            if not around.is_private(os.path.realpath(path)):
                yield from (_installation(Path(path), around), _installation(Path(path).resolve(), around))
    if (
        os.path.isdir(pythons := env.get("UV_PYTHON_INSTALL_DIR", ""))
        and Path(pythons) == downloads.uv_pythons()
    ):
        yield pythons


def _installation(file: Path, around: Surroundings) -> str:
    """A tree of npm packages, a prefix such as a venv, a plugin or a script's package. Else the file."""
    if "node_modules" in file.parts:
        return str(Path(*file.parts[: file.parts.index("node_modules") + 1]))
    prefix = file.parent.parent
    is_managed = file.parent.name == "shims" and (prefix / "versions").is_dir()  # by pyenv and its kind
    if is_managed or (
        file.parent.name == "bin" and (prefix / "lib").is_dir() and prefix != Path.home() / ".local"
    ):
        folders = [prefix]
    else:
        near = file.parents[:3] if is_script(str(file)) else ()
        folders = [*filter(is_plugin, file.parents[:4])]
        folders += [each for each in near if any((each / name).is_file() for name in _MANIFESTS)]
    for folder in folders[:1]:
        real = folder.resolve()
        # A workspace has hidden files, which only a jail's own folders mask.
        if not around.is_private(str(real)) and not any(
            each.is_relative_to(real) for each in around.writable
        ):
            return str(folder)
    return str(file)
