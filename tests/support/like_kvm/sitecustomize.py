"""Makes the sbx of any Python that has this folder on its path run the machine that KVM users get, under TCG.

A sandbox has four CPUs by default. Its domain and kernel command line are KVM's, but for the CPU itself.
"""

import sys
from importlib.machinery import PathFinder
from pathlib import Path

# Without these an emulated CPU hangs or runs stale code. sbx/vm/domain.py says why.
NEEDED_BY_TCG = ("tsc_early_khz=", "init_on_alloc=1")


def patch_domain(module):
    from xml.etree import ElementTree

    from msgspec.structs import replace

    original = module.domain_xml
    ElementTree.register_namespace("qemu", module.QEMU_NAMESPACE)

    def domain_xml(hardware, *rest):
        kvm, tcg = (
            ElementTree.fromstring(original(replace(hardware, accel=each), *rest)) for each in ("kvm", "tcg")
        )
        kvm.set("type", tcg.get("type"))
        kvm.remove(kvm.find("cpu"))
        kvm.append(tcg.find("cpu"))
        features = kvm.find("features")
        for own in features.findall("gic"):
            features.remove(own)
        features.extend([*tcg.findall("features/gic"), tcg.find("features/tcg")])
        for word in tcg.find("os/cmdline").text.split():
            if word.startswith(NEEDED_BY_TCG):
                kvm.find("os/cmdline").text += f" {word}"
        return ElementTree.tostring(kvm, encoding="unicode")

    module.domain_xml = domain_xml


def patch_host(module):
    identity = module.cpu_identity
    module.choose_accel = lambda setting, guest: "tcg"
    # So that these machines share no template with the usual ones.
    module.cpu_identity = lambda accel: f"{identity(accel)}-like-kvm"


def patch_machine(module):
    original = module.set_defaults

    def set_defaults(sandbox):
        original(sandbox)
        sandbox.cpus = 4

    module.set_defaults = set_defaults


PATCHES = {"sbx.vm.domain": patch_domain, "sbx.vm.host": patch_host, "sbx.lifecycle.machine": patch_machine}


class Patcher:
    """Patches a module as it is imported, so that a command loads no more than it usually does."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name not in PATCHES or not (spec := PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module

        def exec_module(module):
            execute(module)
            PATCHES[name](module)

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, Patcher)
# Python loads only the first of this name, and some tests bring one of their own.
_others = [each for each in sys.path if Path(each) != Path(__file__).parent]
if _next := PathFinder.find_spec("sitecustomize", _others):
    exec(_next.loader.get_code("sitecustomize"), {"__name__": "sitecustomize", "__file__": _next.origin})
