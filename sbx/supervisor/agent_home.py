"""Keeping files in the guest's home folder current, without undoing what was changed there.

The manifests of what sbx wrote are kept in the guest, so that restoring a snapshot restores them too.
"""

import asyncio
import base64
import copy
import hashlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec

from sbx.agents import settings_file
from sbx.agents.settings_file import Keys, Table
from sbx.supervisor.guest import Guest
from sbx.text import one_line

T = TypeVar("T")

_MANIFESTS = ".local/state/sbx"
_BATCH = 2 << 20
_ATTEMPTS = 3


class DesiredSettings(msgspec.Struct):
    """What one settings file should hold."""

    values: dict[Keys, Any] = {}
    # Those that replace what is there.
    forced: set[Keys] = set()
    # By the table that lists MCP servers, the form of an entry.
    server_tables: dict[Keys, Table] = {}


class _SettingsManifest(msgspec.Struct):
    format: int = 1
    files: dict[str, dict[str, str]] = {}


class _CopyManifest(msgspec.Struct):
    format: int = 1
    files: dict[str, str] = {}


def _sha(data: bytes | None) -> str | None:
    return None if data is None else hashlib.sha256(data).hexdigest()


def _change(path: str, was: str | None, data: bytes | None, mode: int = 0o600) -> dict[str, Any]:
    encoded = None if data is None else base64.b64encode(data).decode()
    return {"path": path, "was": was, "base64": encoded, "mode": mode}


def _parse_manifest(data: bytes | None, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data or b"{}", type=kind)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return kind()


class GuestHome:
    def __init__(self, guest: Guest, notice: Callable[[str], None], timeout: float = 60) -> None:
        self._guest = guest
        self._notice = notice
        self._timeout = timeout

    async def read(self, *paths: str) -> dict[str, bytes | None]:
        return await self._guest.ask(dict[str, bytes | None], "home_read", paths=paths, timeout=self._timeout)

    async def _swap(self, changes: list[dict[str, Any]]) -> set[str]:
        batches: list[list[dict[str, Any]]] = []
        size = _BATCH
        for change in changes:
            weight = len(change["base64"] or "") + 6 * len(change["path"]) + 200
            if size + weight > _BATCH:
                batches.append([])
                size = 0
            batches[-1].append(change)
            size += weight
        done: set[str] = set()
        for batch in batches:
            done |= await self._guest.ask(set[str], "home_swap", changes=batch, timeout=self._timeout)
        return done

    async def _save_manifest(self, path: str, before: bytes | None, manifest: msgspec.Struct) -> None:
        if (after := msgspec.json.encode(manifest)) != before:
            await self._swap([_change(path, _sha(before), after)])

    async def merge_settings(
        self, owner: str, wanted: Mapping[str, DesiredSettings], servers: Mapping[str, str], *, insist: bool
    ) -> None:
        """Merge settings into their files. One that cannot be understood is reported and left as it is."""
        manifest_path, pending = f"{_MANIFESTS}/{owner}.json", list(wanted)
        # An agent that is running may write its file between our reading and our writing.
        for _ in range(_ATTEMPTS):
            if not pending:
                return
            found = await self.read(manifest_path, *pending)
            manifest = _parse_manifest(found.get(manifest_path), _SettingsManifest)
            changes, written = [], {}
            for path in pending:
                try:
                    if path not in found:
                        raise ValueError("it is too large, or not a plain file")
                    earlier = manifest.files.get(path, {}) if found[path] else {}
                    made, written[path] = await asyncio.to_thread(
                        _merged, path, found[path], wanted[path], earlier, servers, insist
                    )
                    changes += made
                except (ValueError, RecursionError) as error:
                    self._notice(f"~/{path} in the sandbox was left as it is: {one_line(str(error), 200)}")
            done = await self._swap(changes)
            pending = [each["path"] for each in changes if each["path"] in written.keys() - done]
            manifest.files |= {path: entries for path, entries in written.items() if path not in pending}
            await self._save_manifest(manifest_path, found.get(manifest_path), manifest)
        for path in pending:
            self._notice(f"~/{path} in the sandbox could not be written")

    async def mirror(self, owner: str, files: Mapping[str, tuple[bytes, bool]]) -> None:
        """Add, update and remove copies, except those that were edited or deleted in the guest."""
        manifest_path = f"{_MANIFESTS}/{owner}.json"
        before = (await self.read(manifest_path)).get(manifest_path)
        manifest = _parse_manifest(before, _CopyManifest)
        digests = {path: hashlib.sha256(data).hexdigest() for path, (data, _) in files.items()}
        changes = [
            _change(path, manifest.files.get(path), data, 0o755 if executable else 0o644)
            for path, (data, executable) in files.items()
            if manifest.files.get(path) != digests[path]
        ]
        changes += [_change(path, was, None) for path, was in manifest.files.items() if path not in files]
        done = await self._swap(changes)
        kept = {path: was for path, was in manifest.files.items() if path in files}
        manifest.files = kept | {path: digest for path, digest in digests.items() if path in done}
        if before or manifest.files:
            await self._save_manifest(manifest_path, before, manifest)


def _merged(
    path: str,
    before: bytes | None,
    wanted: DesiredSettings,
    manifest: Mapping[str, str],
    servers: Mapping[str, str],
    insist: bool,
) -> tuple[list[dict[str, Any]], dict[str, str]]:
    table = settings_file.parse(path, before or b"")
    unchanged = settings_file.digest(table)
    written = settings_file.offer(table, copy.deepcopy(wanted.values), manifest, insist, wanted.forced)
    for keys, template in wanted.server_tables.items():
        settings_file.list_servers(table, keys, template, servers)
    if settings_file.digest(table) == unchanged:
        return [], written
    after = settings_file.render(path, before or b"", table)
    if len(after) > 2560 * 1024:
        raise ValueError("it is too large")
    changes = [_change(path, _sha(before), after)]
    if before and settings_file.loses_comments(path, before):
        changes.insert(0, _change(f"{path}.{(_sha(before) or '')[:8]}.bak", None, before))
    return changes, written
