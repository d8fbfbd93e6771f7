"""What a user can do and see in one side's folder. A guest runs this file alone, so it imports no other.

Every content holds a unique word. Whatever destroys content returns the words that it destroyed. It takes the
file away before it reads it, so the answer is exact even while the engine changes that path.
"""

import contextlib
import ctypes
import errno
import itertools
import json
import os
import re
import shutil
import stat
import subprocess
import time

_WORD = re.compile(r"(?:host|guest|SECRET|OWN)-\d+;")
_AT_CWD, _NO_REPLACE, _EXCHANGE = -100, 1, 2
_LIBC = ctypes.CDLL(None, use_errno=True)
_GIT = ["git", "-c", "maintenance.auto=false", "-c", "gc.auto=0", "-c", "core.abbrev=40"]


def words_in(text):
    return _WORD.findall(text)


def paths_below(top, skipping=()):
    """All but folders."""
    for folder, folders, names in os.walk(top):
        links = [name for name in folders if os.path.islink(f"{folder}/{name}")]
        folders[:] = [name for name in folders if name not in skipping]
        yield from (f"{folder}/{name}" for name in names + links if name not in skipping)


def _read(path):
    """Its kind, a colon and its content."""
    mode = os.lstat(path).st_mode
    if not stat.S_ISREG(mode):
        return f"link:{os.readlink(path)}"
    with open(path, encoding="latin-1") as file:
        return f"{'program' if mode & 0o100 else 'file'}:{file.read()}"


def _contents(top, skipping=()):
    found = {}
    for path in paths_below(top, skipping):
        with contextlib.suppress(OSError):
            found[path[len(top) + 1 :]] = _read(path)
    return found


def _rename(old, new, flags):
    if _LIBC.renameat2(_AT_CWD, os.fsencode(old), _AT_CWD, os.fsencode(new), flags):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Hands:
    def __init__(self, top, spare):
        """`spare` is a folder on the same file system, and is not synced."""
        self._top, self._spare, self._numbers = top, spare, itertools.count()

    def _at(self, path, making=False):
        if making:
            os.makedirs(os.path.dirname(f"{self._top}/{path}"), exist_ok=True)
        return f"{self._top}/{path}"

    def _spare_name(self):
        os.makedirs(self._spare, exist_ok=True)
        return f"{self._spare}/{os.getpid()}-{next(self._numbers)}"

    def _destroy(self, path):
        words = []
        with contextlib.suppress(OSError):
            if stat.S_ISDIR(os.lstat(path).st_mode):
                for name in os.listdir(path):
                    words += self._destroy(f"{path}/{name}")
                os.rmdir(path)
            else:
                os.rename(path, taken := self._spare_name())
                if os.path.isdir(taken):  # the engine has just made it one
                    return self._destroy(taken)
                words = words_in(_read(taken))
                os.unlink(taken)
        return words

    def exists(self, path):
        return os.path.lexists(self._at(path))

    def remove(self, path):
        return self._destroy(self._at(path))

    def put(self, path, text, kind="file"):
        """Replace whatever is there in one move, by a file, a link, or a folder with one file."""
        target, new = self._at(path, making=True), self._spare_name()
        if kind == "link":
            os.symlink(text, new)
        else:
            if kind == "folder":
                os.mkdir(new)
            with open(f"{new}/x" if kind == "folder" else new, "w") as file:
                file.write(text)
        try:
            _rename(new, target, _NO_REPLACE)
        except FileExistsError:
            _rename(new, target, _EXCHANGE)
        return self._destroy(new)

    def overwrite(self, path, text):
        with open(os.open(self._at(path, True), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o644), "r+") as file:
            words = words_in(file.read())
            file.seek(0)
            file.truncate()
            file.write(text)
        return words

    def append(self, path, text, beginning=""):
        """To a file that is there, and that has this beginning."""
        with open(os.open(self._at(path), os.O_RDWR | os.O_APPEND | os.O_NOFOLLOW), "r+") as file:
            if not file.read().startswith(beginning):
                raise OSError(errno.EINVAL, "It is another file")
            file.write(text)

    def move(self, old, new):
        _rename(self._at(old), self._at(new, making=True), _NO_REPLACE)

    def chmod(self, path, mode):
        os.chmod(self._at(path), mode)

    def git(self, repository, arguments, mark="nobody", input=""):
        """The status, output and errors. The `mark` ends up in each reflog line that the command writes."""
        folder = os.path.normpath(self._at(repository))
        env = os.environ | {
            "GIT_AUTHOR_NAME": "User",
            "GIT_AUTHOR_EMAIL": "user@example.test",
            "GIT_COMMITTER_NAME": "User",
            "GIT_COMMITTER_EMAIL": mark,
            "GIT_CEILING_DIRECTORIES": os.path.dirname(folder),
            "GIT_EDITOR": "true",
            "LC_ALL": "C",
        }
        command = [*_GIT, "-C", folder, *arguments]
        done = subprocess.run(command, env=env, input=input, capture_output=True, encoding="latin-1")
        return done.returncode, done.stdout, done.stderr

    def _git_dir(self, repository):
        path = self._at(f"{repository}/.git")
        with contextlib.suppress(OSError), open(path) as pointer:
            return os.path.join(self._at(repository), pointer.read().removeprefix("gitdir:").strip())
        return path

    def moves(self, repository, mark):
        """The ref, old and new value of each update that marked commands made. Asking git would be racy."""
        logs = _contents(f"{self._git_dir(repository)}/logs")
        lines = ((ref, line) for ref, text in logs.items() for line in text.partition(":")[2].splitlines())
        return [(ref, *line.split()[:2]) for ref, line in lines if f"<{mark}>" in line]

    def files(self):
        return _contents(self._top, [".git"])

    def locks(self):
        return [path for path in paths_below(self._top) if "/.git/" in path and path.endswith(".lock")]

    def remove_locks(self, older_than=None):
        """By default, those from before this machine's boot."""
        older_than = older_than or time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        for path in self.locks():
            with contextlib.suppress(OSError):
                if os.lstat(path).st_mtime < older_than:
                    os.unlink(path)

    def remove_tree(self, path):
        shutil.rmtree(self._at(path), ignore_errors=True)

    def secrets(self, also=()):
        """Where each planted secret is: in any file, or in any object, reachable or not."""
        found = {}
        for top in (self._top, *also):
            places = _contents(top)
            for git_dir in [f"{top}/{path[:-5]}" for path in places if f"/{path}".endswith("/HEAD")]:
                if os.path.isdir(f"{git_dir}/objects"):
                    listing = [f"--git-dir={git_dir}", "cat-file", "--batch-all-objects", "--batch"]
                    places[f"the objects of {git_dir}"] = self.git("", listing)[1]
            for place, text in places.items():
                found |= {word: place for word in words_in(text) if word.startswith("SECRET")}
        return found


def serve(top, spare, requests, answers):
    hands = Hands(top, spare)
    for line in requests:
        name, arguments = json.loads(line)
        try:
            answer = [None, getattr(hands, name)(*arguments)]
        except OSError as error:
            answer = [error.errno, error.strerror]
        print(json.dumps(answer), file=answers, flush=True)
