"""The sandbox provider "sbx" for Inspect AI. Each sample gets a temporary microVM of its own."""

import asyncio
import os
import re
import sys
from pathlib import Path
from typing import Any, ClassVar, Literal, overload

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)

from sbx.base.errors import OutputLimitError, SbxError, UsageError
from sbx.config.reader import read_toml
from sbx.programs.operations import USER
from sbx.sdk.aio import AsyncClient, AsyncSandbox

# Like Inspect's own Docker sandbox, it has no network unless its configuration says so.
_DEFAULTS = {"cpus": 1, "memory": "2G", "preset": ["locked"]}
_NAME = re.compile("inspect-[0-9a-f]{8}")


def _options(config: SandboxEnvironmentConfigType | None) -> dict[str, Any]:
    if config is None:
        return dict(_DEFAULTS)
    if not isinstance(config, str):
        raise UsageError("the sbx sandbox is configured by a TOML file", 'write sandbox=("sbx", "FILE.toml")')
    try:
        values = read_toml(Path(config), dict[str, Any])
    except OSError as error:
        raise UsageError(f"{config} cannot be read: {error.strerror}", "name a TOML file") from None
    if own := values.keys() & {"workspace", "name", "mode", "remove", "use_defaults"}:
        raise UsageError(
            f"{config} cannot set {min(own)}", "remove it; a sample's `files` go into /workspace"
        )
    return _DEFAULTS | values


def _translated(error: SbxError, user: str | None) -> Exception:
    if user is not None and "there is no user" in error.message:
        return SandboxUserUnsupportedError(error.message)
    return SandboxUnavailableError(f"{error.message}; {error.hint}")


@sandboxenv(name="sbx")
class SbxEnvironment(SandboxEnvironment):
    # Those that no `sample_cleanup` has removed yet.
    _open: ClassVar[list["SbxEnvironment"]] = []

    def __init__(self, box: AsyncSandbox, config: SandboxEnvironmentConfigType | None) -> None:
        super().__init__()
        self.box, self._config = box, config

    @classmethod
    def default_concurrency(cls) -> int:
        return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        _options(config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        name = f"inspect-{os.urandom(4).hex()}"
        # Without defaults, so that the mounts and secrets in the user's settings never reach the model.
        # Purged, since hundreds of samples would push the user's own sandboxes out of the trash.
        box = await AsyncClient().create(
            name=name, remove=True, purge=True, use_defaults=False, **_options(config)
        )
        cls._open.append(environment := cls(box, config))
        return {"default": environment}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in (each.as_type(cls) for each in environments.values()):
            await environment.box.close()
            cls._open.remove(environment)

    @classmethod
    async def task_cleanup(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool
    ) -> None:
        left = [each for each in cls._open if each._config == config]
        for each in left:
            cls._open.remove(each)
            if not cleanup:
                await each.box.keep()
                print(f"Kept {each.box.name}. `inspect sandbox cleanup sbx` removes it.")
        await asyncio.gather(*(each.box.close() for each in left))

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        client = AsyncClient()
        for each in await client.list():
            if _NAME.fullmatch(each.name) and id in (None, each.name):
                await (await client.get(each.id)).remove(force=True, purge=True)

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        try:
            done = await self.box.exec(
                cmd, stdin=input or b"", cwd=cwd, env=env, user=user or USER, timeout=timeout, limit=limit
            )
        except OutputLimitError as error:
            shown = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR
            raise OutputLimitExceededError(shown, error.output.decode(errors="replace")) from None
        except SbxError as error:
            if cwd is not None and "there is no folder" in error.message:
                return ExecResult(False, 1, "", error.message)
            raise _translated(error, user) from error
        stderr = done.stderr.decode(errors="replace")
        if done.timed_out:
            raise SandboxTimeoutError(
                f"the command ran for {timeout} s", done.text + stderr, reason="command"
            )
        if done.status == 126 and stderr.startswith("sbx: ") and "Permission denied" in stderr:
            raise PermissionError(f"Permission denied: {cmd[0]}")
        return ExecResult(done.ok, done.status, done.text, stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        try:
            await self.box.files.write(file, contents, user=user or USER)
        except SbxError as error:
            raise _translated(error, user) from error

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        try:
            data = await self.box.files.read(file, user=user or USER, limit=limit)
        except OutputLimitError:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None) from None
        except SbxError as error:
            raise _translated(error, user) from error
        return data.decode() if text else data
