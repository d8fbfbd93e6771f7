"""A task's whole life on the screen of `sbx top`, at 80 columns."""

import pytest

from tests.support.screen import Window

pytestmark = pytest.mark.slow


def test_a_task_is_started_attended_to_and_landed(sbx):
    sbx.init_repository()
    sbx.configure('cpus = 1\nmemory = "1G"\nagent = "shell"\ncheck = "test -f kept && test ! -f extra"\n')
    sbx("policy", "allow", "--global", "pay.test", "--ask")

    def press(keys, pattern):
        window.child.send(keys)
        window.wait(pattern, timeout=900)
        print(window.text)

    with Window(sbx.terminal("top", dimensions=(24, 80))) as window:
        window.wait("There is no task")
        press("n", "New task")
        press("login", "┃ login")
        press("\r", "┏━ Prompt")
        press("echo 1 >kept; git add .; git commit -qm Keep; echo Committed", "Committed")
        press("\r", r"login +shell +done .* \+1 -0.*\n +Committed")

        press("j", r"^>! login")
        window.screen.reset()
        press("t", r"\A(?![\s\S]*q quit)[\s\S]*\$$")
        window.submit("PS1=")
        window.submit("python3 -m http.server 3000 &")
        window.wait("Serving HTTP")
        window.submit("echo 2 | tee extra; curl -so/dev/null https://pay.test; echo ended $?")
        window.wait("^2$")
        press("\x1c", r"^>! login.*\n.*http://3000\.login\.localhost:\d+[\s\S]*held .*pay\.test")
        press("\t", "needs approval")
        press("d", r"ended \d[\s\S]*refused: GET pay")

        press("j", r"^>! login +shell +waiting")
        press("v", r"done[\s\S]*\+2[\s\S]*\+1")
        press("q", "l land")
        press("l", "y land")
        press("y", "sbx task land login: failed")
        press("q", "l land")
        press("u", r"1 file: extra[\s\S]*y undo")
        press("y", r"done\n+Removed 1 file[\s\S]*takes this back")
        press("q", "l land")
        press("l", "y land")
        press("y", "sbx task land login: done")
        press("q", "login +shell +landed")
        window.child.send("q")
        assert window.finish() == 0
    assert sbx.git("log", "-1", "--format=%s") == "Keep" and (sbx.project / "kept").exists()
