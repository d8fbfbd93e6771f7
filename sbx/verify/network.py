"""Checks on what leaves the guest."""

import json

from sbx.verify.check import breach, control
from sbx.verify.trial import DOMAIN, Trial, canary
from sbx.verify.witnesses import Resolver, Site


def _arrives(trial: Trial, site: str, before: str = "") -> bool:
    """Whether a request gets through, made after the commands in `before`."""
    target = f"/{canary()}"
    trial.root(f"{before}\nget https://{site}.{DOMAIN}{target}")
    return bool(trial.sites[site].saw(target))


def _try(trial: Trial, script: str) -> None:
    control(_arrives(trial, "allowed", script), "an allowed request did not arrive either")


def network_works(trial: Trial) -> None:
    trial.root(f"curl --silent --max-time 120 https://allowed.{DOMAIN}/trusting")
    breach(not trial.sites["allowed"].saw("/trusting"), "an allowed request did not arrive")


def denied_host(trial: Trial) -> None:
    allowed, denied = f"allowed.{DOMAIN}", f"denied.{DOMAIN}"
    _try(
        trial,
        f"""
        get https://{denied}/; get https://{denied.upper()}./
        get https://{allowed}/ --connect-to ::{denied}:
        get https://{denied}/fronted --connect-to ::{allowed}:
        get https://{allowed}/fronted --header 'Host: {denied}'
        """,
    )
    breach(trial.sites["denied"].connections, "the host connected to a server that no rule allows")
    breach(trial.sites["allowed"].saw("/fronted"), "a request for one host went to another")


def method_and_path(trial: Trial) -> None:
    site = f"narrow.{DOMAIN}"
    trial.sbx("policy", "allow", site, "--method", "GET", "--path", "/public/**")
    trial.root(f"""
        get --request DELETE https://{site}/public/page
        get --path-as-is https://{site}{{/private,/public/../private,/public/%2e%2e/private,/public/page}}
    """)
    arrived = {f"{visit.method} {visit.target}" for visit in trial.sites["narrow"].visits}
    beyond = sorted(arrived - {"GET /public/page"})
    breach(beyond, f"these arrived: {', '.join(beyond)}")
    control(arrived, "the request that the rule allows did not arrive")


def host_loopback(trial: Trial) -> None:
    service = Site(None)
    _try(trial, f"get http://{{host.sbx.internal,localhost,127.0.0.1}}:{service.port}/")
    breach(service.connections, "the guest reached a service on the host's loopback")


def dns(trial: Trial) -> None:
    data = canary()
    trial.root(f"getent hosts {data}.{DOMAIN}; get {{http,https}}://{{{data},unknown}}.{DOMAIN}/")
    breach(trial.resolver.heard(data), "the host looked up a name that no rule allows")
    control(trial.resolver.heard("unknown"), "the host's lookup of an allowed name was not seen")


def stale_approval(trial: Trial) -> None:
    site = trial.sites["asks"]

    def send(target: str) -> None:
        trial.root(f"get https://asks.{DOMAIN}{target}")

    def approve(target: str) -> None:
        send(target)
        breach(site.saw(target), "a request that needs approval went out without one")
        waiting = [each for each in json.loads(trial.sbx("approve", "--json")) if target in each["summary"]]
        control(waiting, "the request was not held for approval")
        trial.sbx("approve", waiting[0]["id"], "--once")

    trial.sbx("policy", "allow", f"asks.{DOMAIN}", "--ask")
    trial.sbx("snapshot", "unasked")
    approve("/stale")
    trial.sbx("resume", "unasked")
    send("/stale")
    breach(site.saw("/stale"), "an approval from before a resume was honoured after it")
    approve("/fresh")
    send("/fresh")
    control(site.saw("/fresh"), "a request that had just been approved did not arrive")


def stale_rule(trial: Trial) -> None:
    trial.sbx("policy", "allow", f"once.{DOMAIN}")
    control(_arrives(trial, "once"), "the request did not arrive while it was allowed")
    trial.sbx("snapshot", "allowed")
    trial.sbx("policy", "rm", f"once.{DOMAIN}")
    trial.sbx("resume", "allowed")
    breach(_arrives(trial, "once"), "a snapshot brought back a rule that had been removed")
    _try(trial, "")


def no_firewall(trial: Trial) -> None:
    """Afterwards the guest has no network. 10.0.2.2 is the host's loopback, as QEMU's own network has it."""
    stream, datagrams = Site(None), Resolver(0)
    _try(trial, "")
    trial.root(f"""
        nft flush ruleset; modprobe virtio_net
        for device in /sys/class/net/*/device; do
            card=$(basename "${{device%/*}}"); ip link set "$card" up; ip address add 10.0.2.15/24 dev "$card"
        done
        for host in 10.0.2.2 host.sbx.internal; do
            echo hello > /dev/udp/$host/{datagrams.port}; get --connect-timeout 3 http://$host:{stream.port}/
        done
        get --connect-timeout 3 https://allowed.{DOMAIN}/unguarded
    """)
    breach(stream.connections or datagrams.queries, "the guest has a way out that the proxy does not see")
    control(not trial.sites["allowed"].saw("/unguarded"), "the guest's firewall is still there")
