"""Giving an agent a prompt, and continuing its last conversation."""

import re
from collections.abc import Sequence
from typing import ClassVar

from sbx.agents.profile import Profile
from sbx.agents.settings_file import fill
from sbx.base.errors import UsageError
from sbx.base.files import SandboxDocument
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.sessions import SessionInfo, run_in_guest
from sbx.sandbox.setup import workspace_folder

# In bytes. Linux takes no argument of more than 128 KiB.
MAX_PROMPT = 120_000
# Whole sequences, so that coloured output reads well. No ESC is left, so nothing can end a paste.
_CONTROLS = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\a\x1b\n]*(?:\a|\x1b\\)|[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]"
)
_ANY_EXISTS = 'cd && IFS= && for each in $1; do test -s "$each" && exit; done'


class Arguments(SandboxDocument, kw_only=True):
    """By agent, the user's arguments. It gets them again when it is restarted."""

    NAME: ClassVar[str] = "agent-arguments.json"

    agents: dict[str, list[str]] = {}


def remembered(sandbox: SandboxRecord, agent: str, given: Sequence[str]) -> list[str]:
    if given:
        with Arguments.editing(sandbox) as stored:
            stored.agents[agent] = list(given)
    return Arguments.of(sandbox).agents.get(agent, [])


def as_prompt(profile: Profile, text: str) -> str:
    """Agents act on a leading "-", "/" or "!", even after spaces, and on single words such as "exit"."""
    text = _CONTROLS.sub("", re.sub(r"\r\n?", "\n", text)).strip()
    if not text or len(text.encode()) > MAX_PROMPT:
        raise UsageError(
            f"the prompt must be text of up to {MAX_PROMPT:,} bytes", "name a file in the project for more"
        )
    is_plain = text[0].isalnum() and len(text.split(maxsplit=1)) > 1
    return f"Prompt: {text}" if text[0] == "-" or (profile.converses and not is_plain) else text


def has_conversation(sandbox: SandboxRecord, profile: Profile) -> bool:
    """The guest is asked, since only its disk knows after a crash or a rollback."""
    if not (profile.continue_args and profile.conversations):
        return bool(profile.continue_args)
    pattern = fill(profile.conversations, {"folder": re.sub(r"[^A-Za-z0-9]", "?", workspace_folder(sandbox))})
    command = ["sh", "-c", _ANY_EXISTS, "sh", pattern]
    return (
        run_in_guest(sandbox, command, cwd="/", timeout=120, helper="conversation", inside=True).status == 0
    )


def start_args(agent: str, profile: Profile, text: str | None, continues: bool) -> tuple[list[str], bool]:
    """Also returns whether the text must still be pasted."""
    resumed = profile.continue_args if continues else []
    if text is None or (profile.pastes and not profile.prompt_args):
        return resumed, text is not None
    if profile.prompt_args:
        return [*resumed, *fill(profile.prompt_args, {"task": text})], False
    if "{task}" not in profile.task_args:
        raise UsageError(
            f"the profile of {agent} does not say how it takes a prompt", "give it `prompt_args`"
        )
    return fill(profile.task_args, {"task": text}), False


def is_listening(profile: Profile, program: SessionInfo) -> bool:
    """One that was started for a single task reads no further prompt."""
    marks = set(profile.task_args) - {"{task}"}
    return program.terminal and not (marks and marks <= set(program.argv[1:]))
