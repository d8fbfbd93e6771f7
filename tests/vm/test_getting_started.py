"""Types the commands of docs/getting-started.md into a terminal, and compares the output with the page's."""

import re
import shlex

import pexpect

from tests.support import models
from tests.support.cli import REPOSITORY
from tests.support.screen import Window
from tests.support.upstream import Internet, Reply

KEY = "made-up-key-for-the-first-run"


def documented():
    """Each command, and a pattern for its whole output. The page writes `...` where it leaves some out."""
    page = (REPOSITORY / "docs" / "getting-started.md").read_text()
    for block in re.findall(r"```console\n(.*?)```", page, re.DOTALL):
        for entry in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            command, _, output = entry.partition("\n")
            yield command, ".*".join(re.escape(part.strip()) for part in output.split("..."))


def enter_the_key(window):
    window.wait(":$")
    window.child.send(f"{KEY}\r")


def ask_for_a_change(window):
    window.wait("bypass permissions on", timeout=1000)
    window.submit("Add a line to the README")
    window.wait("All done")
    window.submit("/exit")


DIALOGUES = {"sbx secret set anthropic": enter_the_key, "sbx run claude": ask_for_a_change}


def test_the_commands_do_what_the_page_says(sbx):
    steps = list(documented())
    assert DIALOGUES.keys() < {command for command, _ in steps}
    sbx.init_repository()
    with Internet(sbx.top / "internet") as internet:
        model = models.Anthropic(internet)
        model.script = [models.shell("echo more >> README.md")]
        internet.serve("example.com", lambda request: Reply(body=b"<title>Example Domain</title>\n"))
        sbx.configure(internet.config())
        for command, output in steps:
            script = f'sbx() {{ {shlex.join(sbx.command)} "$@"; }}; {command}'
            env = sbx.env | {"PAGER": "cat"}
            how = {"encoding": "utf-8", "codec_errors": "replace", "dimensions": (50, 200)}
            with Window(pexpect.spawn("bash", ["-c", script], cwd=sbx.project, env=env, **how)) as window:
                DIALOGUES.get(command, lambda window: None)(window)
                assert window.finish(timeout=600) == 0, f"{command}\n{window.text}"
                assert re.fullmatch(output, window.text.strip(), re.DOTALL), f"{command}\n{window.text}"
                assert KEY not in window.raw
        assert model.keys == {KEY}
