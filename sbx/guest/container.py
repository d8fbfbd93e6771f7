"""Running programs in the project's container.

A program joins the container's namespaces, but stays in a control group of the guest agent's. So signals,
timeouts and terminals work as they do outside, which `docker exec` would not give.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from sbx.guest.files import AGENT, COMMANDS, HOME, LAYERS, include_in_gitconfig, make_folder
from sbx.guest.link import operation
from sbx.guest.machine import checked, libc

T = TypeVar("T")

# On the disk, so that a snapshot has the one that suits its containers.
STATE = Path("/var/lib/sbx/container.json")
# It holds process ids, so it must not outlast a boot.
RUNNING = Path("/run/sbx/container.json")
TRUST_VARIABLES = Path("/etc/sbx/trust/variables.json")

# Under /dev, where the container always has a writable folder, and `docker commit` takes nothing.
_HOME, _ETC, _COMMANDS = "/dev/sbx-home", "/dev/sbx-etc", "/dev/sbx-bin"
_GIT_FILES = ("gitconfig.workspace", "gitconfig.secrets", "gitconfig.signing", "gitignore.workspace")
_GLIBC = "/lib/ld-linux-aarch64.so.1" if os.uname().machine == "aarch64" else "/lib64/ld-linux-x86-64.so.2"
_CLONE_FS, _MOUNTS, PIDS, NETWORK = 0x200, 0x20000, 0x20000000, 0x40000000
_AT_FDCWD, _CLONE_TREE, _FROM_HANDLE = -100, 1 | 0x8000 | os.O_CLOEXEC, 4


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: list[int]
    home: str
    shell: str


def _join(namespace: str, kind: int) -> None:
    with open(namespace, "rb") as file:
        checked(libc.setns(file.fileno(), kind), "enter the container")


@contextlib.contextmanager
def joined(pid: int, kind: int) -> Iterator[None]:
    """The processes or sockets that this thread makes meanwhile are the container's."""
    name = "pid" if kind == PIDS else "net"
    with open(f"/proc/thread-self/ns/{name}", "rb") as own:
        _join(f"/proc/{pid}/ns/{name}", kind)
        try:
            yield
        finally:
            libc.setns(own.fileno(), kind)


def inside(pid: int, work: Callable[..., T], *args: str) -> T:
    """Calls it in a thread that sees the container's files. It must import nothing."""

    def entered() -> T:
        checked(libc.unshare(_CLONE_FS), "enter the container")
        _join(f"/proc/{pid}/ns/mnt", _MOUNTS)
        return work(*args)

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(entered).result()


def running() -> dict[str, Any] | None:
    """What `devcontainer.py` stored, if the container is up."""
    with contextlib.suppress(OSError, ValueError):
        state: dict[str, Any] = json.loads(STATE.read_bytes()) | json.loads(RUNNING.read_bytes())
        if state["id"] in Path(f"/proc/{state['pid']}/cgroup").read_text():
            return state
    return None


@operation("container_running")
async def container_running() -> bool:
    return running() is not None


def _rows(path: str) -> list[list[str]]:
    with contextlib.suppress(FileNotFoundError), open(path, errors="replace") as file:
        return [line.rstrip("\n").split(":") + [""] * 6 for line in file]
    return []


def account(user: str) -> Account:
    """Call it `inside` the container."""
    user = user.partition(":")[0]
    for name, _, uid, gid, _, home, shell, *_ in _rows("/etc/passwd"):
        if user in (name, uid):
            groups = [int(row[2]) for row in _rows("/etc/group") if name in row[3].split(",")]
            return Account(name, int(uid), int(gid), [int(gid), *groups], home, shell or "/bin/sh")
    if not (user := "0" if user == "root" else user).isdigit():
        raise LookupError(f"the container has no user {user!r}")
    return Account(user, int(user), int(user), [int(user)], "/tmp", "/bin/sh")


def _is_same_file(path: str, other: os.stat_result) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(os.stat(path), other)
    return False


def _clone(path: str) -> int:
    return checked(libc.open_tree(_AT_FDCWD, os.fsencode(path), _CLONE_TREE), f"share {path}")


def _attach(tree: int, target: str, owner: int = 0) -> None:
    try:
        if not _is_same_file(target, os.fstat(tree)):
            make_folder(target, owner, owner)
            result = libc.move_mount(tree, b"", _AT_FDCWD, os.fsencode(target), _FROM_HANDLE)
            checked(result, f"mount {target}")
    finally:
        os.close(tree)


def _link(path: str, target: str) -> None:
    if not (os.path.islink(path) and os.readlink(path) == target):
        if os.path.lexists(path):
            os.replace(path, f"{path}.before-sbx")
        os.symlink(target, path)


def _link_git_dir(relative: str, git_dir: str, folder: str, project: os.stat_result) -> None:
    """The container has the project in another place, from which a relative path in `.git` leads nowhere."""
    for top in (folder, *map(str, Path(folder).parents)):
        if _is_same_file(top, project) and not os.path.lexists(link := os.path.normpath(f"{top}/{relative}")):
            make_folder(os.path.dirname(link), 0, 0)
            os.symlink(git_dir, link)


def prepare(pid: int, folder: str, who: Account, wanted: dict[str, Any]) -> bool:
    """Give the container the agents, their settings, git's and the shared folders, where it lacks them.

    Returns whether its workspace `folder` is the top of the project.
    """
    root, project = wanted["root"], os.stat(wanted["root"])
    for name in wanted["folders"]:
        make_folder(HOME / name)
    layers = [str(each) for each in LAYERS.glob("*") if each.is_mount()]
    places = {_HOME: str(HOME), _ETC: "/etc", _COMMANDS: str(COMMANDS)}
    places |= {path: path for path in (*layers, *sorted([root, *wanted["mounts"]]))}
    own = {f"{who.home}/{name}": str(HOME / name) for name in wanted["folders"]}
    # Cloning takes time, so a look from outside comes first. An absolute link can mislead only that look.
    trees = {
        target: _clone(source)
        for target, source in (places | own).items()
        if os.path.isdir(source) and not _is_same_file(f"/proc/{pid}/root{target}", os.stat(source))
    }
    signs = (COMMANDS / "sbx-sign").exists()

    def work() -> bool:
        if (is_top := _is_same_file(folder, project)) and root in trees:
            os.close(trees[root])
            trees[root] = _clone(folder)  # with the volumes that are mounted in it
        for target in list(trees):
            _attach(trees.pop(target), target, who.uid if target in own else 0)
        for relative, git_dir in wanted["git_links"].items():
            _link_git_dir(relative, git_dir, folder, project)
        for name in wanted["files"]:
            _link(f"{who.home}/{name}", f"{_HOME}/{name}")
        if os.path.exists(f"{_HOME}/.npmrc") and not os.path.lexists(f"{who.home}/.npmrc"):
            _link(f"{who.home}/.npmrc", f"{_HOME}/.npmrc")
        for name in _GIT_FILES:
            _link(f"/etc/{name}", f"{_ETC}/{name}")
        for name in _GIT_FILES[:2]:
            include_in_gitconfig(f"/etc/{name}")
        if signs:
            make_folder(COMMANDS, 0, 0)
            _link(f"{COMMANDS}/sbx-sign", f"{_COMMANDS}/sbx-sign")
        return is_top

    try:
        return inside(pid, work)
    except OSError as error:
        raise OSError(f"the container cannot be prepared, as when it is read-only: {error}") from None
    finally:
        for tree in trees.values():
            os.close(tree)


def _check_start(cwd: str, command: str, path: str) -> None:
    if not os.path.isdir(cwd):
        raise NotADirectoryError(f"there is no folder {cwd}")
    # The kernel would only say "not found" of an agent that is there, but lacks its loader.
    found = shutil.which(command, path=path)
    if not (found and os.path.realpath(found).startswith(f"{LAYERS}/")):
        return
    with open(found, "rb") as file:
        head = file.read(4096)
    if head.startswith(b"#!"):
        words = os.fsdecode(head[2:].partition(b"\n")[0]).split()
        needed = next(word for word in words if not word.endswith("/env") and not word.startswith("-"))
        if not shutil.which(needed, path=path):
            name = os.path.basename(needed)
            raise LookupError(f"{command} cannot run in this container, which has no {name}: add that to it")
    elif _GLIBC.encode() in head and not os.path.exists(_GLIBC):
        raise LookupError(
            f"{command} needs glibc, and this container has musl or no C library: "
            "use an image that is based on Debian, Ubuntu or Fedora"
        )


def entry(
    wanted: dict[str, Any], command: str, user: str, cwd: str, env: dict[str, str]
) -> tuple[int, Account, str, dict[str, str]]:
    """The container's process, and what `user`, `cwd` and `env` are in it. "agent" is its own user."""
    if not (state := running()):
        raise LookupError("the project's container is not running")
    pid, folder, usual = state["pid"], state["folder"], Account(*state["account"])
    is_top = prepare(pid, folder, usual, wanted)
    who = usual if user in ("agent", str(AGENT)) else inside(pid, account, user)
    root = wanted["root"]
    if cwd == root or (is_top and cwd.startswith(f"{root}/")):
        cwd = folder + cwd.removeprefix(root)
    theirs = {key: value for key, value in state["env"].items() if key not in wanted["unset"]}
    # These name the guest's files. The container has its own values, from the wrapper of runc.
    trust = json.loads(TRUST_VARIABLES.read_bytes())
    ours = {key: value for key, value in env.items() if key not in trust or key not in theirs}
    names = {"HOME": who.home, "USER": who.name, "LOGNAME": who.name}
    merged = {"SHELL": who.shell, "LANG": "C.UTF-8"} | theirs | names | ours
    merged["PATH"] = f"{merged.get('PATH', os.defpath)}:{_COMMANDS}"
    inside(pid, _check_start, cwd, command, merged["PATH"])
    return pid, who, cwd, merged
