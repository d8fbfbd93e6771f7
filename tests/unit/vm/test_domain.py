import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from sbx.vm import domain
from sbx.vm.records import Hardware

EXPECTED = Path(__file__).parent / "expected"


def xml(accel="kvm", top=Path("/sandbox"), share=True, incoming=False, **more):
    hardware = Hardware(accel=accel, cpu="any", qemu="10.0", cpus=2, memory=4 << 30, share=share, **more)
    layers = [top / "disks" / name for name in ("image.qcow2", "top.qcow2")]
    layout = domain.Layout(Path("/run/one"), top / "vmlinuz", layers, top / "layers", ["claude.img"])
    return domain.domain_xml(hardware, layout, Path("/cache/emulator"), incoming, 2_000_000)


def test_the_kvm_domain_is_as_expected():
    assert xml() + "\n" == (EXPECTED / "kvm.xml").read_text()


@pytest.mark.parametrize("accel", ["kvm", "tcg"])
@pytest.mark.parametrize("restoring", [False, True])
@pytest.mark.parametrize("arm64", [False, True])
def test_libvirts_schema_accepts_it(accel, restoring, arm64):
    schema = "/usr/share/libvirt/schemas/domain.rng"
    text = xml(accel, share=restoring, incoming=restoring, arm64=arm64)
    done = subprocess.run(
        ["xmllint", "--noout", "--relaxng", schema, "-"], input=text, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr


def test_emulation_changes_no_device():
    kvm, tcg = xml("kvm"), xml("tcg")
    assert kvm.partition("<devices>")[2].partition("</devices>")[0] in tcg


def offered(text):
    """What of KVM's own is left to the guest, and whether it has a real-time clock."""
    root = ElementTree.fromstring(text)
    disabled = {each.get("name") for each in root.findall("cpu/feature[@policy='disable']")}
    disabled |= {each.tag for each in root.findall("features/*[@state='off']")}
    return {"vmx", "svm", "pmu"} - disabled, 'value="rtc=on"' in text


def test_under_kvm_a_guest_gets_no_pmu_and_nests_only_if_asked():
    assert offered(xml()) == (set(), True)
    assert offered(xml(nested=True)) == ({"vmx", "svm"}, True)


def test_memory_that_the_first_release_saved_under_kvm_gets_the_machine_that_it_had():
    assert offered(xml(devices=2)) == ({"vmx", "svm", "pmu"}, False)


def test_a_device_whose_interrupts_kvm_would_lose_is_refused(monkeypatch):
    assert len(ElementTree.fromstring(xml()).findall("devices/*/address")) == 13
    monkeypatch.setattr(domain, "SLOTS", 10)
    with pytest.raises(AssertionError, match="interrupts"):
        xml()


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
