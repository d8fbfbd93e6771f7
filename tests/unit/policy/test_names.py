import ipaddress
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sbx.http.names import BadNameError, authority, canonical_host, split_authority
from tests.support.rules import allow, deny, policy, request

LABELS = st.text("abcxz", min_size=1, max_size=5)
NAMES = st.lists(LABELS, min_size=1, max_size=4).map(".".join)


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("EXAMPLE.test.", "example.test"),
        ("bücher.test", "xn--bcher-kva.test"),
        ("BÜCHER\u3002test", "xn--bcher-kva.test"),
        ("XN--BCHER-KVA.test", "xn--bcher-kva.test"),
        ("\uff45xample.test", "example.test"),
        ("exam\u00adple.test", "example.test"),
        ("_acme.example.test", "_acme.example.test"),
        ("2130706433", "127.0.0.1"),
        ("0x7f.1", "127.0.0.1"),
        ("0177.0.0.1.", "127.0.0.1"),
        ("\uff11\uff12\uff17.1", "127.0.0.1"),
        ("0", "0.0.0.0"),
        ("::ffff:127.0.0.1", "127.0.0.1"),
        ("[2001:DB8:0::1]", "2001:db8::1"),
    ],
)
def test_every_spelling_has_one_canonical_form(text, canonical):
    assert canonical_host(text) == canonical


@pytest.mark.parametrize(
    "text",
    [
        *("", ".", "a..test", "example.test..", "[example.test]", "good.test\0.evil.test", "a@b.test"),
        *("a.test\n", "a b.test", "a/b.test", "-a.test", "a%2etest", "a\uff0fb.test", "a\uff20b.test"),
        *("1.2.3.4.5", "example.123", "256.1.1.1", "fe80::1%eth0", "[::1", "\udc80.test"),
        *("a" * 64 + ".test", "a." * 127 + "ab"),
    ],
)
def test_what_is_no_name_is_refused(text):
    with pytest.raises(BadNameError):
        canonical_host(text)


@given(st.text("aZ09x..-_:[]@%/ \n\0ßéא\u200d\u3002\uff11\uff0f\u2100", max_size=9))
def test_a_name_is_refused_or_becomes_plain_and_stays_so(text):
    try:
        host = canonical_host(text)
    except BadNameError:
        return
    assert re.fullmatch(r"[a-z0-9_.:-]+", host)
    assert canonical_host(str(host)) == host
    assert split_authority(authority(host, 8080), 443) == (host, 8080)
    assert host.address is None or str(host.address) == host


@given(NAMES, st.randoms(use_true_random=False), st.booleans())
def test_no_spelling_gets_past_a_deny(name, random, dotted):
    wide = {letter: chr(ord(letter) + 0xFEE0) for letter in name if letter != "."}
    spelled = "".join(random.choice([c, c.upper(), wide.get(c, "\u3002")]) for c in name) + "." * dotted
    assert policy(allow("**"), deny(name)).decide(request(f"GET {spelled}/")).effect == "deny"


@given(st.ip_addresses(v=4))
def test_every_numeric_form_is_the_address(address):
    a, b, c, d = address.packed
    forms = [str(int(address)), hex(int(address)), f"0{a:o}.{b:#x}.{c * 256 + d}", f"[::ffff:{address}]"]
    assert {canonical_host(form).address for form in forms} == {ipaddress.ip_address(address)}


@given(NAMES, LABELS, LABELS)
def test_wildcards_stop_at_label_boundaries(name, one, two):
    def reached(pattern):
        hosts = (name, f"{one}.{name}", f"{two}.{one}.{name}", f"x-{name}", f"{name}.x-{one}")
        return [policy(allow(pattern)).decide(request(f"GET {host}/")).allowed for host in hosts]

    assert reached(name) == [True, False, False, False, False]
    assert reached(f"*.{name}") == [False, True, False, False, False]
    assert reached(f"**.{name}") == [False, True, True, False, False]


@pytest.mark.parametrize("text", ["a.test:0", "a.test:65536", "a.test:", "a.test:x", "::1", "a.test:80\n"])
def test_a_bad_port_is_refused(text):
    with pytest.raises(BadNameError):
        split_authority(text, 443)
