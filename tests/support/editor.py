"""An editor, built on the Agent Client Protocol's own client library. It offers all that it can."""

import asyncio

import acp
from acp import schema

SERVER_KEY = "the-editors-own-key"


class Editor:
    def __init__(self):
        self.said, self.asked, self.introduction = "", [], None

    async def session_update(self, session_id, update, **_):
        if isinstance(update, schema.AgentMessageChunk):
            self.said += update.content.text

    async def request_permission(self, session_id, tool_call, options, **_):
        self.asked.append("permission")
        chosen = next(each for each in options if each.kind == "allow_once")
        outcome = schema.AllowedOutcome(outcome="selected", option_id=chosen.option_id)
        return schema.RequestPermissionResponse(outcome=outcome)

    async def read_text_file(self, **_):
        self.asked.append("read")
        return schema.ReadTextFileResponse(content="a file of the host")

    async def write_text_file(self, **_):
        self.asked.append("write")

    async def create_terminal(self, **_):
        self.asked.append("terminal")
        return schema.CreateTerminalResponse(terminal_id="1")


def converse(sbx, agent, text, *flags):
    """One prompt. Returns the editor, with what sbx printed as `log`."""
    editor, log = Editor(), sbx.top / "acp.log"
    files = schema.FileSystemCapabilities(read_text_file=True, write_text_file=True)
    key = schema.EnvVariable(name="KEY", value=SERVER_KEY)
    server = schema.McpServerStdio(name="mine", command="/bin/true", args=[], env=[key])

    async def talk():
        command = [*sbx.command, "acp", agent, *flags]
        how = {
            "env": sbx.env,
            "cwd": sbx.project,
            "transport_kwargs": {"stderr": errors, "shutdown_timeout": 60},
        }
        async with acp.spawn_agent_process(editor, *command, **how) as (link, process):
            offered = schema.ClientCapabilities(fs=files, terminal=True)
            editor.introduction = await link.initialize(acp.PROTOCOL_VERSION, offered)
            session = await link.new_session(cwd=str(sbx.project), mcp_servers=[server])
            editor.ending = (
                await link.prompt(session.session_id, [schema.TextContentBlock(type="text", text=text)])
            ).stop_reason
        editor.status = process.returncode

    with log.open("wb") as errors:
        try:
            asyncio.run(talk())
        finally:
            editor.log = log.read_text()
            print(editor.log)
    return editor
