"""1,000 rules and a million audit records, each beside a tenth of that."""

import json
import os
import time
from unittest import mock

from sbx.audit import chain
from sbx.audit.log import AuditLog
from sbx.policy import store as rules
from sbx.sandbox import store
from tests.support.cli import CACHE, Sbx
from tests.support.rules import allow, deny, request

RULES, RECORDS = 1000, 1_000_000
ROUNDS = 7
# What looks at every rule or record may take ten times as long. The rest should not notice.
LINEAR, FLAT = 10, 1.5


def store_rules(sandbox, count):
    """Hosts, wildcards, ranges, and a quarter on the paths of the one host that is asked for."""
    kinds = (
        lambda n: allow(f"host{n}.example.test"),
        lambda n: deny(f"**.zone{n}.example.test"),
        lambda n: allow(f"10.{n // 256}.{n % 256}.0/24:5432"),
        lambda n: allow("api.example.test", method="GET", path=f"/v1/team{n}/**"),
    )
    with rules.edit(sandbox) as stored:
        stored.add(kinds[n % 4](n) for n in range(count))


def write_records(sandbox, count):
    """The seconds that a record took, in ten samples. None is folded, so that all are there to read."""
    samples, batch = [], count // 20
    endless = (float("inf"), 0)
    with (
        mock.patch.multiple(chain, ALLOWED=endless, OVERALL=endless),
        AuditLog(sandbox.id, sandbox.name) as log,
    ):
        for _ in range(10):
            started = time.perf_counter()
            for n in range(batch):
                about = {
                    "host": "api.example.test",
                    "port": 443,
                    "method": "GET",
                    "path": f"/v1/team3/{n % 500}",
                }
                number = log.record("egress", decision="allow", **about)
                log.record("egress-result", request=number, host=about["host"], status=200, received=1024)
            samples.append((time.perf_counter() - started) / (2 * batch))
        log.record("egress", decision="deny", host="other.example.test", port=443)
    return samples


def decisions(sandbox, host, allowed):
    """Every request is new, so that no remembered answer helps."""
    policy, samples = rules.load(sandbox), []
    for turn in range(ROUNDS):
        asked = [request(f"GET {host.format(f'{turn}-{n}')}/v1/team3/{turn}/{n}") for n in range(2000)]
        started = time.perf_counter()
        verdicts = {policy.decide(each).allowed for each in asked}
        samples.append((time.perf_counter() - started) / len(asked))
        assert verdicts == {allowed}
    return samples


def command(sbx, name, words, expected, rounds):
    samples = []
    for _ in range(rounds):
        started = time.perf_counter()
        done = sbx(*words.split(), "-n", name)
        samples.append(time.perf_counter() - started)
        assert expected in done.stdout, done
    return samples


def measure(report):
    sbx = Sbx(CACHE)
    sbx.configure('[audit]\nmax_size = "1G"\n')
    try:
        with mock.patch.dict(os.environ, sbx.env):
            compare(sbx, report)
    finally:
        sbx.destroy()


def compare(sbx, report):
    large, small = store.reserve("large"), store.reserve("small")
    for sandbox, share in ((large, 1), (small, 10)):
        store_rules(sandbox, RULES // share)
    sbx("policy", "ls", "-n", "small")  # the package clients are asked once

    def both(name, beside, target, take):
        report.compare(name, take(large), beside, take(small), target=target)

    def run(words, expected, rounds=ROUNDS):
        return lambda sandbox: command(sbx, sandbox.name, words, expected, rounds)

    many, few = f"{RULES:,} rules", f"{RULES // 10:,} rules"
    both(f"Allowing a request, {many}", few, FLAT, lambda each: decisions(each, "api.example.test", True))
    both(f"Denying a request, {many}", few, FLAT, lambda each: decisions(each, "h{}.example.test", False))
    both(f"sbx policy check, {many}", few, LINEAR, run("policy check api.example.test/v1/team3/x", "allowed"))
    both(f"sbx policy ls, {many}", few, LINEAR, run("policy ls", "host0.example.test"))

    many, few = f"{RECORDS:,} records", f"{RECORDS // 10:,} records"
    sizes = {large.id: RECORDS, small.id: RECORDS // 10}
    both(f"Writing one of {many}", few, FLAT, lambda each: write_records(each, sizes[each.id]))
    assert json.loads(sbx("log", "--verify", "--json", "-n", "large").stdout)["records"] > RECORDS
    both(f"sbx log --last 20, {many}", few, FLAT, run("log --last 20", "other.example.test"))
    both(f"sbx log --denied, {many}", few, LINEAR, run("log --denied", "other.example.test"))
    both(f"sbx log --verify, {many}", few, LINEAR, run("log --verify", "intact", 3))
    both(f"sbx policy suggest, {many}", few, LINEAR, run("policy suggest", "other.example.test", 3))
