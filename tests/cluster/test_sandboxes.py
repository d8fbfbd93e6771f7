"""Sandboxes in real pods, as a user with only the rights of images/rbac.yaml. Guests are emulated."""

import json
from types import SimpleNamespace

import pytest

from tests.cluster import node
from tests.cluster.images import IMAGE
from tests.support.cli import REPOSITORY, wait_for
from tests.support.kubernetes import HOST, ControlPlane
from tests.support.machines import listed, recall, start_keeper
from tests.support.remote import python, without_linux
from tests.support.upstream import Internet

TOKEN = "made-up-token-0123456789abcdef"
CURL = 'curl -s -H "Authorization: Bearer $API_KEY" https://api.example.test'


@pytest.fixture(scope="module")
def world(module_sbx):
    sbx = module_sbx
    node.isolate()
    with ControlPlane(sbx.top / "cluster") as plane, Internet(sbx.top / "internet", node.ADDRESS) as internet:
        node.start(plane)
        api = internet.serve("api.example.test")
        settings = internet.config().replace(str(internet.authority.path), "ca.pem")
        files = {"config.toml": settings, "ca.pem": internet.authority.path.read_text()}
        plane.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "sbx"}, "data": files})
        sbx.configure(f'cpus = 1\npreset = "locked"\n[kubernetes]\nimage = "{IMAGE}"\nkvm_resource = ""\n')
        sbx.env |= {"KUBECONFIG": str(plane.kubeconfig), "SBX_HOST": HOST}
        without_linux(sbx)
        sbx.init_repository()
        sbx("secret", "set", "api", "--host", "api.example.test", "--var", "API_KEY", input=TOKEN)
        yield SimpleNamespace(sbx=sbx, plane=plane, api=api)


def test_the_guest_has_a_placeholder_and_the_pod_has_no_privilege(world):
    sbx, api = world.sbx, world.api
    sbx("create", "--secret", "api")
    assert sbx.sh("cat README.md") == "shop"
    assert "is not allowed" in sbx.sh(CURL) and api.requests == []
    sbx("policy", "allow", "api.example.test")
    assert TOKEN not in sbx.sh(f"{CURL}; env")
    assert api.requests[0].headers["Authorization"] == f"Bearer {TOKEN}"
    (pod,) = world.plane.get("pods")
    probe = f"id -u; grep CapEff /proc/self/status; ls /var/run/secrets; grep -rlsF {TOKEN} /data /tmp"
    seen = world.plane.kubectl("exec", pod["metadata"]["name"], "--", "sh", "-c", probe, check=False)
    assert seen.split() == ["1000", "CapEff:", "0" * 16]


def test_a_program_outlives_its_pod_and_gets_its_secret_back_unattended(world):
    sbx, plane = world.sbx, world.plane
    start_keeper(sbx, "shop")
    sbx("run", "-d", "--", "sh", "-c", f"while sleep 2; do {CURL} -m 20; done")
    (before,) = plane.get("pods")
    plane.kubectl("delete", "pod", before["metadata"]["name"])
    world.api.requests.clear()
    wait_for(lambda: world.api.requests, timeout=300)
    assert world.api.requests[0].headers["Authorization"] == f"Bearer {TOKEN}"
    assert plane.get("pods")[0]["metadata"]["uid"] != before["metadata"]["uid"]
    assert recall(sbx, "shop") == ("first", "first", 1)
    sbx("kill", "sh")


def test_a_suspended_sandbox_has_no_pod_and_keeps_its_volume(world):
    sbx, plane = world.sbx, world.plane
    sbx("suspend")
    wait_for(lambda: not plane.get("pods"))
    assert listed(sbx, "shop")["state"] == "suspended" and not plane.get("pods")
    assert "api.example.test" in sbx("policy", "ls").stdout
    wait_for(lambda: not plane.get("pods"))
    assert recall(sbx, "shop") == ("first", "first", 2)
    assert listed(sbx, "shop")["state"] == "running"


def test_work_is_pulled_and_rm_leaves_only_the_audit_trail(world):
    sbx = world.sbx
    sbx.sh("echo work >work.txt; git add .; git commit -qm Work")
    assert "holds work" in sbx("rm", "--yes", check=False).stderr
    sbx("pull")
    assert sbx.git("show", "sbx/shop:work.txt") == "work"
    sbx("rm", "--yes")
    wait_for(lambda: not world.plane.get("pods"))
    sbx("rm", "--undo")
    assert sbx.sh("cat work.txt") == "work"
    sbx("rm", "--yes", "--purge")
    wait_for(lambda: not world.plane.left())
    assert sbx.json("ls") == [] and list((sbx.data / "remote").iterdir()) == []
    trail = sbx("log", "-n", "shop", "--json").stdout.splitlines()
    assert {"egress", "pull"} <= {json.loads(line)["kind"] for line in trail}
    sbx("log", "-n", "shop", "--verify")


def test_inspect_gives_each_sample_a_pod(world):
    sbx, script = (
        world.sbx,
        """
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

@solver
def name():
    async def solve(state, generate):
        state.output.completion = (await sandbox().exec(["hostname"])).stdout
        return state
    return solve

samples = [Sample(each, target="inspect-") for each in "ab"]
task = Task(samples, solver=name(), scorer=includes(), sandbox="sbx")
(log,) = eval(task, model="mockllm/model", display="none", max_sandboxes=2)
right = [each for each in log.samples if not log.error and each.scores["includes"].value == "C"]
print(log.error or len({each.output.completion for each in right}))
""",
    )
    # With all of Linux's calls, which Inspect itself uses.
    assert python(sbx, script, PYTHONPATH=str(REPOSITORY)) == "2"
    wait_for(lambda: not world.plane.left())


def test_each_attempt_has_a_pod_and_the_winner_comes_home(world):
    sbx, plane = world.sbx, world.plane
    task = f"case $(hostname) in *-2) {CURL} >won;; *) touch lost;; esac"
    flags = ("--agent", "shell", "-n", 2, "--secret", "api", "--allow", "api.example.test")
    tried = sbx.json("try", *flags, "--check", "test -s won", task)
    assert [each["check"] for each in tried["attempts"]] == ["failed", "passed"]
    assert world.api.requests[-1].headers["Authorization"] == f"Bearer {TOKEN}"
    wait_for(lambda: not plane.get("pods"))
    assert sbx.json("try", "ls") == tried and not plane.get("pods")
    sbx("try", "accept", "2", "--branch", "winner")
    assert sbx.git("rev-parse", "winner") == tried["attempts"][1]["result"]["commit"]
    assert "was accepted already" in sbx("try", "accept", "1", "--force", check=False).stderr
    sbx("try", "discard")
    assert len(sbx.json("ls", "--trash")) == len(tried["attempts"])
    sbx("prune", "--purge")
    wait_for(lambda: not plane.left())
