import difflib
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from sbx.vm import domain
from sbx.vm.records import Hardware

EXPECTED = Path(__file__).parent / "expected"


def xml(accel="kvm", top=Path("/sandbox"), share=True, incoming=False):
    hardware = Hardware(accel=accel, cpu="any", qemu="10.0", cpus=2, memory=4 << 30, share=share)
    layers = [top / "disks" / name for name in ("image.qcow2", "top.qcow2")]
    layout = domain.Layout(Path("/run/one"), top / "vmlinuz", layers, top / "layers", ["claude.img"])
    return domain.domain_xml(hardware, layout, Path("/cache/emulator"), incoming, 2_000_000)


def test_the_kvm_domain_is_as_expected():
    assert xml() + "\n" == (EXPECTED / "kvm.xml").read_text()


@pytest.mark.parametrize("accel", ["kvm", "tcg"])
@pytest.mark.parametrize("restoring", [False, True])
def test_libvirts_schema_accepts_it(accel, restoring):
    schema = "/usr/share/libvirt/schemas/domain.rng"
    text = xml(accel, share=restoring, incoming=restoring)
    done = subprocess.run(
        ["xmllint", "--noout", "--relaxng", schema, "-"], input=text, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr


def test_emulation_changes_no_device():
    kvm, tcg = xml("kvm"), xml("tcg")
    changed = [line for line in difflib.ndiff(kvm.splitlines(), tcg.splitlines()) if line.startswith("- ")]
    assert len(changed) == 3  # the domain's type, the kernel's arguments and the CPU
    assert kvm[kvm.index("<devices>") :] == tcg[tcg.index("<devices>") :]


def test_there_is_no_network_card_and_no_vsock():
    devices = {each.tag for each in ElementTree.fromstring(xml()).find("devices")}
    assert devices == {
        "emulator",
        "disk",
        "controller",
        "channel",
        "serial",
        "memballoon",
        "rng",
        "filesystem",
    }


def test_a_path_stays_data():
    top = Path("/a,b'c\"d/<x/>&amp;")
    disk = ElementTree.fromstring(xml(top=top)).find("devices/disk")
    assert disk.find("source").get("file") == f"{top}/disks/top.qcow2"


def test_every_layers_format_is_stated_and_the_chain_is_ended():
    disk = ElementTree.fromstring(xml()).find("devices/disk")
    assert disk.find("driver").get("type") == disk.find("backingStore/format").get("type") == "qcow2"
    end = disk.find("backingStore/backingStore")
    assert (end.attrib, list(end)) == ({}, [])
