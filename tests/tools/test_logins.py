"""The real agents sign in once, against a provider that rotates its refresh tokens."""

import json
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import models
from tests.support.cli import wait_for
from tests.support.issuers import Issuer
from tests.support.upstream import Internet
from tests.vm.test_agent_login import browse

SMALL = ("--workspace", "none", "--preset", "locked", "--memory", "1G", "--cpus", 1)


class ChatGPT(models.OpenAI):
    host = "chatgpt.com"
    # An open WebSocket would outlast its token.
    has_websockets = False

    def handle(self, request):
        if request.path.endswith("/accounts/check"):
            anywhere = dict.fromkeys(
                ("workspace_backend_origin", "account_routing_override"), "NO_CONSTRAINT"
            )
            return models.Reply(body=json.dumps({"accounts": [{"id": "account", **anywhere}]}).encode())
        if request.headers["Upgrade"] and not self.has_websockets:
            return models.Reply(426)
        request.target = request.target.replace("/backend-api/codex/", "/v1/")
        return super().handle(request)


def files_with(tokens, *folders):
    patterns = [part for each in tokens for part in ("-e", each)]
    found = subprocess.run(
        ["grep", "-rlaF", "-D", "skip", *patterns, *folders], capture_output=True, text=True
    )
    return sorted(each.rpartition("/")[2] for each in found.stdout.split())


@pytest.mark.timeout(2400)
def test_one_login_of_codex_serves_three_sandboxes_and_a_trial_through_an_expiry(sbx):
    sbx.init_repository()
    with Internet(sbx.top / "internet") as internet:
        issuer, model = Issuer(internet, "auth.openai.com"), ChatGPT(internet)
        together, met = threading.Barrier(4, issuer.expire, timeout=280), threading.Event()

        def serve(request):
            """The first request of each agent waits for the others, so the token ends for all at once."""
            if request.method == "POST" and request.path.endswith("/responses") and not met.is_set():
                together.wait()
                met.set()
            return issuer.guard(model.handle)(request)

        model.server.handler = serve
        sbx.configure(internet.config())

        first = sbx.terminal("run", "codex", "--name", "one", *SMALL, "--", "--version", timeout=900)
        first.expect("Sign in with your subscription")
        first.sendline("")
        first.expect(r"[?&]state=([\w-]+)[&\s]")
        closing_page = browse(f"/auth/callback?code=made-up-code&state={first.match[1]}")
        if local := re.match(r"http://(?:localhost|127\.0\.0\.1):1455(/.*)", closing_page):
            browse(local[1])
        first.expect("codex is signed in, for all your sandboxes")
        first.expect("codex-cli")
        first.close()
        assert [each["name"] for each in sbx.json("ls")] == ["one"]

        sbx("create", "codex", "--name", "two", *SMALL)
        sbx("fork", "three", "--name", "one")
        model.script = [models.shell("echo hi >note")]
        model.answer = "Finished the task."
        with ThreadPoolExecutor(4) as pool:
            task = ("--", "exec", "--skip-git-repo-check", "Work")
            trial = pool.submit(
                sbx.json, "try", "--agent", "codex", "-n", 1, "--check", "test -f note", "Work"
            )
            wait_for(lambda: together.n_waiting or trial.done(), timeout=900)
            runs = [pool.submit(sbx, "run", "codex", "-n", each, *task) for each in ("one", "two", "three")]
            assert all("Finished the task." in each.result().stdout for each in runs)
            assert [each["check"] for each in trial.result()["attempts"]] == ["passed"]
        assert met.is_set()
        refreshes, model.script, model.has_websockets = issuer.refreshes, [], True
        issuer.expire()  # as overnight
        assert "Finished the task." in sbx("run", "codex", "-n", "two", *task).stdout
        assert (issuer.sign_ins, refreshes, issuer.refreshes, issuer.reuses) == (1, 1, 2, 0)

        for name in ("one", "two", "three"):
            sbx.sh("sync", name)
            sbx("snapshot", "create", "after", "-n", name)
        assert files_with(issuer.issued, sbx.top / "data", sbx.top / "state") == ["secret-values.json"]
        placeholder = json.loads(sbx.sh("cat ~/.codex/auth.json", "two"))["tokens"]["access_token"]
        assert {"memory", "qcow2"} <= {each.split(".")[-1] for each in files_with([placeholder], sbx.data)}
        sbx("try", "discard", "--yes")
        sbx("logout", "codex")
        assert files_with(issuer.issued, sbx.top / "data") == []
        assert "sbx login codex" in sbx("run", "codex", "-n", "one", *task, check=False).stderr


@pytest.mark.timeout(2400)
def test_claude_keeps_its_own_login_through_an_expiry_and_no_other_passes(sbx):
    with Internet(sbx.top / "internet") as internet:
        issuer, model = Issuer(internet, "platform.claude.com"), models.Anthropic(internet)
        model.server.handler = issuer.guard(model.handle)
        sbx.configure(internet.config())

        first = sbx.terminal("run", "claude", *SMALL, "--", "-p", "Work", timeout=900)
        first.expect("Sign in with your subscription")
        first.sendline("")
        first.expect("(?i)paste.*code")
        first.send("made-up-code#state\r")
        first.expect("claude is signed in")
        first.expect("All done.")
        first.close()

        issuer.expire()
        assert "All done." in sbx("run", "claude", "--", "-p", "Work").stdout
        assert (issuer.sign_ins, issuer.refreshes, issuer.reuses) == (1, 1, 0)
        strangers = issuer.tokens()["access_token"]
        ask = f"curl -s https://api.anthropic.com/v1/models -H 'Authorization: Bearer {strangers}'"
        assert "takes only the login of claude" in sbx.sh(ask)

        # The token for scripts needs no sign-in, and stays on the host.
        for_scripts = issuer.tokens()["access_token"]
        sbx("secret", "set", "claude-token", input=for_scripts)
        sbx.env["ANTHROPIC_CUSTOM_HEADERS"] = "X-Team-Key: made-up-4711-header"
        assert "All done." in sbx("run", "claude", "--name", "two", *SMALL, "--", "-p", "Work").stdout
        sent = [each for each in model.server.requests if each.path == "/v1/messages"][-1].headers
        assert (sent["Authorization"], sent["X-Team-Key"]) == (f"Bearer {for_scripts}", "made-up-4711-header")
        assert "x-sbx-headers" not in sent
        sbx("snapshot", "create", "after", "-n", "two")
        assert files_with([for_scripts, "4711-header"], sbx.top / "data") == ["secret-values.json"]
