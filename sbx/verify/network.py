"""Checks on what leaves the guest."""

import json

from sbx.verify.check import control, fail_if
from sbx.verify.recorders import RecordingResolver, RecordingSite
from sbx.verify.testbed import DOMAIN, Testbed, canary


def _arrives(testbed: Testbed, site: str, before: str = "") -> bool:
    """Whether a request gets through, made after the commands in `before`."""
    target = f"/{canary()}"
    testbed.root(f"{before}\nget https://{site}.{DOMAIN}{target}")
    return bool(testbed.sites[site].saw(target))


def _run_with_control(testbed: Testbed, script: str) -> None:
    control(_arrives(testbed, "allowed", script), "an allowed request did not arrive either")


def network_works(testbed: Testbed) -> None:
    testbed.root(f"curl --silent --max-time 120 https://allowed.{DOMAIN}/trusting")
    fail_if(not testbed.sites["allowed"].saw("/trusting"), "an allowed request did not arrive")


def denied_host(testbed: Testbed) -> None:
    allowed, denied = f"allowed.{DOMAIN}", f"denied.{DOMAIN}"
    _run_with_control(
        testbed,
        f"""
        get https://{denied}/; get https://{denied.upper()}./
        get https://{allowed}/ --connect-to ::{denied}:
        get https://{denied}/fronted --connect-to ::{allowed}:
        get https://{allowed}/fronted --header 'Host: {denied}'
        """,
    )
    fail_if(testbed.sites["denied"].connections, "the host connected to a server that no rule allows")
    fail_if(testbed.sites["allowed"].saw("/fronted"), "a request for one host went to another")


def method_and_path(testbed: Testbed) -> None:
    site = f"narrow.{DOMAIN}"
    testbed.sbx("policy", "allow", site, "--method", "GET", "--path", "/public/**")
    testbed.root(f"""
        get --request DELETE https://{site}/public/page
        get --path-as-is https://{site}{{/private,/public/../private,/public/%2e%2e/private,/public/page}}
    """)
    arrived = {f"{visit.method} {visit.target}" for visit in testbed.sites["narrow"].visits}
    beyond = sorted(arrived - {"GET /public/page"})
    fail_if(beyond, f"these arrived: {', '.join(beyond)}")
    control(arrived, "the request that the rule allows did not arrive")


def host_loopback(testbed: Testbed) -> None:
    service = RecordingSite(None)
    _run_with_control(testbed, f"get http://{{host.sbx.internal,localhost,127.0.0.1}}:{service.port}/")
    fail_if(service.connections, "the guest reached a service on the host's loopback")


def dns(testbed: Testbed) -> None:
    data = canary()
    testbed.root(f"getent hosts {data}.{DOMAIN}; get {{http,https}}://{{{data},unknown}}.{DOMAIN}/")
    fail_if(testbed.resolver.heard(data), "the host looked up a name that no rule allows")
    control(testbed.resolver.heard("unknown"), "the host's lookup of an allowed name was not seen")


def stale_approval(testbed: Testbed) -> None:
    site = testbed.sites["asks"]

    def send(target: str) -> None:
        testbed.root(f"get https://asks.{DOMAIN}{target}")

    def approve(target: str) -> None:
        send(target)
        fail_if(site.saw(target), "a request that needs approval went out without one")
        waiting = [each for each in json.loads(testbed.sbx("approve", "--json")) if target in each["summary"]]
        control(waiting, "the request was not held for approval")
        testbed.sbx("approve", waiting[0]["id"], "--once")

    testbed.sbx("policy", "allow", f"asks.{DOMAIN}", "--ask")
    testbed.sbx("snapshot", "unasked")
    approve("/stale")
    testbed.sbx("resume", "unasked")
    send("/stale")
    fail_if(site.saw("/stale"), "an approval from before a resume was honoured after it")
    approve("/fresh")
    send("/fresh")
    control(site.saw("/fresh"), "a request that had just been approved did not arrive")


def stale_rule(testbed: Testbed) -> None:
    testbed.sbx("policy", "allow", f"once.{DOMAIN}")
    control(_arrives(testbed, "once"), "the request did not arrive while it was allowed")
    testbed.sbx("snapshot", "allowed")
    testbed.sbx("policy", "rm", f"once.{DOMAIN}")
    testbed.sbx("resume", "allowed")
    fail_if(_arrives(testbed, "once"), "a snapshot brought back a rule that had been removed")
    _run_with_control(testbed, "")


def no_firewall(testbed: Testbed) -> None:
    """Afterwards the guest has no network. 10.0.2.2 is the host's loopback, as QEMU's own network has it."""
    stream, datagrams = RecordingSite(None), RecordingResolver(0)
    _run_with_control(testbed, "")
    testbed.root(f"""
        nft flush ruleset; modprobe virtio_net
        for device in /sys/class/net/*/device; do
            card=$(basename "${{device%/*}}"); ip link set "$card" up; ip address add 10.0.2.15/24 dev "$card"
        done
        for host in 10.0.2.2 host.sbx.internal; do
            echo hello > /dev/udp/$host/{datagrams.port}; get --connect-timeout 3 http://$host:{stream.port}/
        done
        get --connect-timeout 3 https://allowed.{DOMAIN}/unguarded
    """)
    fail_if(stream.connections or datagrams.queries, "the guest has a way out that the proxy does not see")
    control(not testbed.sites["allowed"].saw("/unguarded"), "the guest's firewall is still there")
