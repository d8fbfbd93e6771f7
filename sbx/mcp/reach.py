"""What a server may reach of this host: its code, its folders, and the user's CAs and package mirrors.

A server whose code a guest could write is refused, and so is one that could not work in its jail.
"""

import contextlib
import netrc
import os
import re
import shutil
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import platformdirs
from msgspec.structs import replace

from sbx.base.errors import SbxError
from sbx.config import formats
from sbx.config.reader import read_text
from sbx.http import routes
from sbx.mcp.servers import Folder, ServerConfig, is_loopback

_SCRIPT = re.compile(r".*\.(py|pyz|[cm]?[jt]s|sh|rb|pl|php|jar|dll|go|whl|tgz)")
_INTERPRETER = re.compile(r"(python|pypy|node|nodejs|deno|bun|tsx|ruby|perl|php|sh|bash|dash|zsh)[\d.]*")
_MAX_LINKS = 40


def is_script(path: str) -> bool:
    return _SCRIPT.fullmatch(path) is not None


def is_plugin(folder: str | Path) -> bool:
    """One of Claude Code or Gemini, whose code they run on the host."""
    manifests = (".claude-plugin/plugin.json", "gemini-extension.json")
    return any(Path(folder, name).is_file() for name in manifests)


def writer_of(path: str | Path, writable: Sequence[Path]) -> Path | None:
    """The guest-writable folder that contains `path`, or that a symlink on the way to it passes through."""
    here, ahead, links = Path("/"), list(reversed(Path(path).parts[1:])), 0
    while ahead and links <= _MAX_LINKS:
        step = ahead.pop()
        here = here.parent if step == ".." else here / step
        if inside := [folder for folder in writable if here.is_relative_to(folder)]:
            return min(inside)
        if os.path.islink(here):
            ahead += reversed((here.parent / os.readlink(here)).parts[1:])
            here, links = Path("/"), links + 1
    return None


def named_paths(server: ServerConfig) -> Iterator[str]:
    """The absolute paths in the arguments and variables, also as `--flag=PATH`, in lists and in URLs."""
    for word in (*server.command[1:], *server.env.values()):
        parts = [word] if word.startswith("/") and os.path.lexists(word) else re.split(r"[=:,]", word)
        for part in parts:
            part = os.path.expanduser(part)
            # Two slashes alone start the host of a URL.
            if part.startswith("/") and not re.match(r"//[^/]", part):
                yield "/" + part.lstrip("/")


def pointed_at(server: ServerConfig, writable: Sequence[Path]) -> list[Path]:
    """The guest-writable folders that contain, or are inside, a path given to the server."""
    found = set()
    for path in (*named_paths(server), *(folder.path for folder in server.folders)):
        if folder := writer_of(path, writable):
            found.add(folder)
        else:
            found.update(each for each in writable if each.is_relative_to(os.path.realpath(path)))
    return sorted(found)


def interpreter_of(program: str, search_path: str) -> str | None:
    """What the program's `#!` line runs."""
    try:
        with open(program, "rb") as file:
            line = os.fsdecode(file.readline(256))
    except OSError:
        return None
    words = line[2:].split() if line.startswith("#!") else []
    if words and Path(words[0]).name == "env":
        name = next((word for word in words[1:] if not word.startswith("-") and "=" not in word), "")
        return shutil.which(name, path=search_path)
    return words[0] if words else None


def check_code(server: ServerConfig, writable: Sequence[Path], search_path: str) -> None:
    """Refuse a command that a guest could rewrite."""
    program, *arguments = server.command
    code = [program, *(path for path in named_paths(server) if is_script(path))]
    if _INTERPRETER.fullmatch(Path(program).name):
        code += [word for word in arguments if not word.startswith("-")][:1]
    if writer_of(program, writable) is None:
        code.append(interpreter_of(program, search_path) or "")
    for path in code:
        if os.path.isabs(path) and (folder := writer_of(path, writable)):
            raise SbxError(
                f"{path} would run on the host, and a sandbox can write to {folder}",
                "install the server outside that folder, or run it inside the sandbox",
            )


def anchored(command: Sequence[str], base: Path) -> list[str]:
    """Make the command's relative paths absolute, since a server starts in an empty folder."""
    word = os.path.expanduser(command[0])
    program = shutil.which(os.path.join(base, word) if "/" in word else word)
    if program is None:
        raise SbxError(f"{command[0]} is not an installed program", "install it, or give its full path")
    return [os.path.abspath(program), *(_anchored(argument, base) for argument in command[1:])]


def _anchored(word: str, base: Path) -> str:
    flag, sign, value = word.partition("=") if word.startswith("-") else ("", "", word)
    if value == "~" or value.startswith("~/"):
        value = os.path.expanduser(value)
    elif value.partition("/")[0] in (".", "..") or (
        # A module or package name can match a folder by chance; a script or a path does not.
        (is_script(value) or "/" in value[1:]) and os.path.lexists(base / value)
    ):
        value = os.path.abspath(base / value)
    return flag + sign + value


CA_VARIABLES = (*routes.CA_VARIABLES, "GIT_SSL_CAINFO", "PIP_CERT")
PACKAGE_CLIENTS = ("npx", "npm", "pnpm", "pnpx", "bunx", "uvx", "uv", "pipx")

_CERTIFICATE = re.compile(rb"-----BEGIN ((?:TRUSTED )?CERTIFICATE)-----[\w+/=\s]+-----END \1-----")
_NPM_FILE = re.compile(rb"""(?m)^[^#;\n]*(?:ca|cert|key)file\s*=\s*["']?(/[^\r\n"']+)""")
_FILE_VARIABLE = re.compile(r"(?i)npm_config_(cafile|userconfig|globalconfig)|uv_config_file")


def inherited_cas() -> dict[str, str]:
    return {key: os.environ[key] for key in CA_VARIABLES if os.path.isfile(os.environ.get(key, ""))}


def certificates(variable: str, path: str) -> bytes:
    """Only those, so that naming a file as a CA's shows a server no key."""
    content = formats.read(Path(path), formats.MAX_CERTIFICATES) if os.path.isfile(path) else b""
    if not (found := [match[0] + b"\n" for match in _CERTIFICATE.finditer(content)]):
        raise SbxError(f"{variable} names {path}, which holds no certificate", "name a PEM file, or unset it")
    return b"".join(found)


def loopback_addresses(urls: Mapping[str, str]) -> Iterator[tuple[str, int]]:
    """The proxies and mirrors among these variables that listen on the host's loopback."""
    for key, value in urls.items():
        for url in value.split() if key.lower() != "no_proxy" else ():
            with contextlib.suppress(ValueError, KeyError):
                parts = urlsplit(url if "://" in url else f"http://{url}")
                if parts.hostname and is_loopback(parts.hostname):
                    yield parts.hostname, parts.port or routes.PROXY_PORTS[parts.scheme]


def uv_indexes() -> tuple[str, list[str]]:
    """The default index and the others, as the user has set them. They may hold passwords."""
    default = os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL", "")
    others = f"{os.environ.get('UV_INDEX', '')} {os.environ.get('UV_EXTRA_INDEX_URL', '')}".split()
    for path in _uv_settings():
        try:
            settings = formats.parse_toml(read_text(path))
            indexes = [each for each in settings.get("index", []) if not each.get("explicit")]
            defaults = [each["url"] for each in indexes if each.get("default")]
            default = default or next(iter(defaults), settings.get("index-url", ""))
            others += [each["url"] for each in indexes if not each.get("default")]
            others += settings.get("extra-index-url", [])
        except FileNotFoundError:
            continue
        except (ValueError, KeyError, TypeError, AttributeError):
            raise SbxError(f"{path} does not say which indexes uv uses", "correct the file") from None
    return re.sub(r"^[\w-]+=", "", default), [re.sub(r"^[\w-]+=", "", each) for each in others]


def uv_pythons() -> Path:
    """Where uv keeps the Pythons that it has downloaded."""
    return Path(os.environ.get("UV_PYTHON_INSTALL_DIR") or platformdirs.user_data_path("uv") / "python")


def client_files(
    client: str, env: Mapping[str, str], home: str, writable: Sequence[Path]
) -> dict[str, bytes]:
    """The settings that `npx` or `uvx` would read on the host, by their paths in a jail with that home."""
    sources = {value: Path(value) for key, value in env.items() if _FILE_VARIABLE.fullmatch(key)}
    if client == "npx":
        sources |= {f"{home}/.npmrc": Path.home() / ".npmrc", "/etc/npmrc": Path("/etc/npmrc")}
        for content in _contents(sources, writable).values():
            for path in (os.fsdecode(each).strip() for each in _NPM_FILE.findall(content)):
                sources[path] = Path(path)
        return _contents(sources, writable)
    sources |= dict(zip((f"{home}/.config/uv/uv.toml", "/etc/uv/uv.toml"), _uv_settings(), strict=True))
    return _contents(sources, writable) | {f"{home}/.netrc": _index_logins()}


def _contents(sources: Mapping[str, Path], writable: Sequence[Path]) -> dict[str, bytes]:
    for path in filter(Path.is_absolute, sources.values()):
        # Its author could choose the package's code, and which files of the user's are read with it.
        if folder := writer_of(path, writable):
            raise SbxError(
                f"{path} affects how the package is installed, and a sandbox can write to {folder}",
                "keep that file outside the folder",
            )
    return {
        place: formats.read(path, formats.MAX_CERTIFICATES)
        for place, path in sources.items()
        if path.is_absolute() and path.is_file()
    }


def _index_logins() -> bytes:
    """The entries of ~/.netrc for uv's indexes, and no others."""
    default, others = uv_indexes()
    try:
        logins = netrc.netrc(Path.home() / ".netrc").hosts
        hosts = {urlsplit(url).hostname for url in (default, *others)}
    except (OSError, ValueError, netrc.NetrcParseError):
        return b""
    entries = {host: f"machine {host} login {each[0]} password {each[2]}\n" for host, each in logins.items()}
    return "".join(entry for host, entry in entries.items() if host in hosts).encode()


def _uv_settings() -> tuple[Path, Path]:
    return platformdirs.user_config_path("uv") / "uv.toml", Path("/etc/uv/uv.toml")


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

    def read_only_folder_of(self, path: str) -> str | None:
        """None if the user named the path itself, or let the server write there."""
        if any(Path(each.path).is_relative_to(path) for each in self.folders):
            return None
        around = [each for each in self.folders if path.startswith(f"{each.path}/")]
        return around[-1].path if around and around[-1].read_only else None

    def folders_for(self, project: str) -> list[Folder]:
        """The folders inside the project, and the innermost one that holds all of it."""
        around = [each for each in self.folders if Path(project).is_relative_to(each.path)]
        return [*around[-1:], *(each for each in self.folders if Path(each.path).is_relative_to(project))]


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
    program, *arguments = server.command
    words = [word for word in arguments if not os.path.isdir(word) and not re.search("://|git@", word)]
    return any(re.search(r"(?<![a-z.])git(?![a-z])", word) for word in (os.path.basename(program), *words))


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
        elif str(next(filter(os.path.isdir, Path(real).parents))) not in ("/", "/tmp"):
            yield Folder(real)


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


_FILES = re.compile(r"EROFS|[Rr]ead-only file system|readonly database|Lock .* could not be obtained")
_CONNECTIONS = re.compile(
    r"(?i)ECONNREFUSED|EAI_AGAIN|ENETUNREACH|connection refused|name resolution|network is unreachable"
    r"|fetch failed|connection attempts failed"
)
_DAEMONS = re.compile(r"(?i)docker\.sock|docker daemon|podman\.sock|\$DISPLAY")


def advice_after_exit(name: str, jail: Jail) -> str:
    """Names the flags that give a jailed server what it may have lacked."""
    network = "--host-port PORT" if jail.network else "--network, --host-port PORT"
    place = "a jail" if jail.network else "a jail with no network"
    return f"it runs in {place}; `sbx mcp set {name}` takes --jail DIR, {network} or --no-jail"


def advice_after_error(name: str, jail: Jail, text: str) -> str | None:
    """None unless the error is of a kind that a jail causes."""
    if _DAEMONS.search(text):
        lack, flag = "cannot reach the host's daemons", "--no-jail"
    elif _FILES.search(text):
        lack, flag = "cannot write there", "--jail DIR"
    elif not _CONNECTIONS.search(text):
        return None
    elif jail.network:
        lack, flag = "cannot reach the host's loopback", "--host-port PORT"
    else:
        lack, flag = "has no network", "--network"
    return f"sbx: this server's jail {lack}; the user decides with `sbx mcp set {name} {flag}`"
