"""The machine that scripts/test-like-kvm runs differs from KVM's only in its CPU."""

import subprocess
import sys
from xml.etree import ElementTree

from tests.support.cli import LIKE_KVM
from tests.unit.vm.test_domain import xml


def test_it_has_every_other_setting_of_kvms():
    script = "from tests.unit.vm.test_domain import xml; print(xml('tcg'))"
    text = subprocess.check_output([sys.executable, "-c", script], env={"PYTHONPATH": LIKE_KVM}, text=True)
    like, kvm = ElementTree.fromstring(text), ElementTree.fromstring(xml("kvm"))
    assert (like.get("type"), like.find("cpu").get("mode")) == ("qemu", "maximum")

    def settings(root):
        words = root.find("os/cmdline").text.split()
        kept = [each for top in root if top.tag != "cpu" for each in top.iter() if each.tag != "cmdline"]
        return {*words, *((each.tag, (each.text or "").strip(), *each.items()) for each in kept)}

    assert settings(kvm) <= settings(like)
    assert settings(like) - settings(kvm) == {
        "tsc_early_khz=2000000",
        "init_on_alloc=1",
        ("tcg", ""),
        ("tb-cache", "256", ("unit", "MiB")),
    }


def test_its_patches_reach_the_default_size_and_the_choice_of_kvm():
    script = """
from sbx.lifecycle.machine import MachineStep
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.step import Change, Spec
from sbx.supervisor.starting import host

sandbox = SandboxRecord(id="a", name="a", project="/")
MachineStep().check(Change(sandbox=sandbox, spec=Spec(), new=True, builder=None))
print(sandbox.cpus, host.cpu_identity("tcg").endswith("-like-kvm"), host.choose_accel.__module__)
"""
    text = subprocess.check_output([sys.executable, "-c", script], env={"PYTHONPATH": LIKE_KVM}, text=True)
    assert text.split() == ["4", "True", "sitecustomize"]
