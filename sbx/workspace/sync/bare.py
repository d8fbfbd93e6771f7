"""Bare repositories among the working files. Git obeys the settings of any folder that looks like one."""

import contextlib
import re

from sbx.tree import nofollow, versions
from sbx.tree.reading import Reader
from sbx.tree.versions import Item

_HEAD = re.compile(rb"ref:|[0-9a-fA-F]{40}")


def makes_a_repository(item: Item) -> bool:
    is_head = item.path.rpartition("/")[2] == "HEAD"
    return is_head and (versions.is_link(item.version) or bool(_HEAD.match(item.data(100))))


class BareRepositories:
    """Those of the user's, since the guest can make none. Its answers are good for one round."""

    def __init__(self, folder: Reader) -> None:
        self._folder = folder
        self._known: dict[str, bool] = {}

    def hold(self, path: str) -> bool:
        return any(self._is_one(folder) for folder in ("", *nofollow.parents(path)))

    def _is_one(self, folder: str) -> bool:
        if folder not in self._known:
            head = self._folder.read(f"{folder}/HEAD".lstrip("/"))
            with head.content or contextlib.nullcontext():
                self._known[folder] = makes_a_repository(head)
        return self._known[folder]
