"""Only the pure functions: nothing here is ever dialled."""

from ipaddress import IPv6Address, ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sbx.http.names import classify_address, own_addresses
from tests.support.rules import allow, deny, policy, request


@pytest.mark.parametrize(
    ("kind", "addresses"),
    {
        "loopback": "127.9.9.9 0.0.0.0 :: ::1 ::ffff:127.0.0.1 64:ff9b::7f00:1 2002:7f00:1:: ::7f00:1",
        "private": "10.0.0.1 172.31.255.255 192.168.1.1 100.64.0.1 fd12::1 64:ff9b::a00:1 2002:c0a8:101::1",
        "link-local": "169.254.1.1 fe80::1 fe80::1%eth0",
        "metadata": "169.254.169.254 100.100.100.200 fd00:ec2::254 64:ff9b::a9fe:a9fe 168.63.129.16",
        "reserved": "224.0.0.1 255.255.255.255 240.0.0.1 ff02::1 2001::1 64:ff9b:1::1",
        "public": "93.184.216.34 172.32.0.1 100.128.0.1 2606:2800::1 64:ff9b::5db8:d822",
    }.items(),
)
def test_an_address_is_judged_as_what_it_means(kind, addresses):
    assert {each: classify_address(each) for each in addresses.split()} == dict.fromkeys(
        addresses.split(), kind
    )


@given(st.ip_addresses(v=4))
def test_wrapping_changes_nothing(address):
    wrapped = [f"::ffff:{address}", f"64:ff9b::{address}", IPv6Address(0x2002 << 112 | int(address) << 80)]
    assert {classify_address(each) for each in wrapped} == {classify_address(address)}


def test_the_hosts_own_addresses_are_read_from_the_kernel(tmp_path):
    (tmp_path / "fib_trie").write_text(
        "Local:\n  +-- 0.0.0.0/0 3 0 5\n     |-- 93.184.216.0\n        /24 link UNICAST\n"
        "     |-- 93.184.216.34\n        /32 host LOCAL\n"
        "     |-- 93.184.216.255\n        /32 link BROADCAST\n"
    )
    (tmp_path / "if_inet6").write_text("26062800000000000000000000000001 02 40 00 80 eth0\n")
    own = own_addresses(tmp_path)
    assert own == {ip_address("93.184.216.34"), ip_address("2606:2800::1")}
    assert classify_address("::ffff:93.184.216.34", own) == "own"


def vetted(rules, address, own=(), what="GET db.test/"):
    judge = policy(*rules)
    return judge.check_address(judge.decide(request(what)), address, own)


def test_a_name_reaches_a_private_address_only_by_leave():
    refusal = vetted([allow("db.test")], "10.0.0.5")
    assert (refusal.effect, refusal.hint) == ("deny", "sbx policy allow db.test --allow-private-ip")
    assert vetted([allow("db.test"), refusal.remedy], "10.0.0.5").allowed
    assert vetted([allow("db.test"), allow("10.0.0.0/24:443")], "10.0.0.5").allowed
    assert not vetted([allow("db.test"), allow("10.0.0.0/24:22")], "10.0.0.5").allowed
    assert not vetted([allow("**:*")], "10.0.0.5", what="GET 10.0.0.5/").allowed


def test_the_hint_for_a_private_address_keeps_the_rules_limits():
    refusal = vetted([allow("*.test", method="GET")], "10.0.0.5")
    assert refusal.hint == "sbx policy allow db.test --method GET --allow-private-ip"


@pytest.mark.parametrize("address", ["127.0.0.1", "::1", "0.0.0.0", "169.254.169.254", "fe80::1", "10.9.9.9"])
def test_no_rule_reaches_the_host_itself_or_a_metadata_service(address):
    rules = [allow("db.test", allow_private_ip=True), allow("0.0.0.0/0:*"), allow("::/0:*"), allow(address)]
    assert not vetted(rules, address, own=[ip_address("10.9.9.9")]).allowed


def test_a_denied_range_holds_for_names_that_lead_into_it():
    rules = [allow("db.test"), deny("93.184.0.0/16")]
    assert not vetted(rules, "64:ff9b::5db8:d822").allowed
    assert vetted(rules, "93.185.0.1").allowed
