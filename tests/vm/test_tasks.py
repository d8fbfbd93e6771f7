"""Two tasks beside the user's own work, with a shell for an agent. The test_task_*.py files go deeper."""

import urllib.request

import pytest

import sbx as api
from tests.support.cli import wait_for

CHECK = "test $(cat *.share | wc -l) -le 1"


def test_of_two_tasks_that_fail_together_the_second_lands_after_its_mend(folders):
    folders.init_repository()
    (folders.project / "README.md").write_text("mine\n")
    client, tasks = api.Client(), {}
    for name in ("login", "billing"):
        script = f"echo {name} >{name}.share; git add .; git commit -qm {name}"
        tasks[name] = client.new_task(".", name, script, agent="shell")
    assert [each["state"] for each in folders.json("task", "wait")] == ["done", "done"]
    assert folders.git("show", "sbx/billing:billing.share") == "billing"

    folders("run", "--task", "login", "-d", "--", "busybox", "httpd", "-fp", "127.0.0.1:3000")
    (page,) = wait_for(lambda: tasks["login"].info().pages)
    host = page.url.removeprefix("http://").rstrip("/")
    request = urllib.request.Request(
        f"http://127.0.0.1:{host.split(':')[1]}/login.share", None, {"Host": host}
    )
    assert urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read() == b"login\n"

    folders("task", "land", "login", "--check", CHECK)
    landed = folders.git("rev-parse", "main")
    with pytest.raises(api.ConflictError, match="the check failed"):
        tasks["billing"].land(CHECK)
    assert folders.git("rev-parse", "main") == landed

    tasks["billing"].sandbox().exec(["sh", "-c", "git rebase main && git mv billing.share billing.own"])
    tasks["billing"].sandbox().exec(["sh", "-c", "git stash && git stash apply"])
    assert tasks["billing"].land(CHECK).outcome == "landed"
    tasks["billing"].sandbox().exec(["git", "stash", "drop"])
    folders("task", "rm", "login", "billing")
    assert folders.git("ls-files").split() == ["README.md", "billing.own", "login.share"]
    assert (folders.git("status", "--porcelain"), folders.git("branch")) == ("M README.md", "* main")
