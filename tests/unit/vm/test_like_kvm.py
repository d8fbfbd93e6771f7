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
