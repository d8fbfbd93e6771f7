"""A project's second sandbox beside its first. Its devcontainer has an image, a Feature and a command."""

import shutil

from benchmarks.parts.report import timed
from tests.support.cli import CACHE, Sbx
from tests.support.containers import world_of, write

ROUNDS = 2
READY = ("run", "--devcontainer", "--", "python3", "-c", "")


def measure(report):
    sbx, first, second = Sbx(CACHE), [], []
    try:
        with world_of(sbx) as world:
            feature = world.registry.push_feature("note", "#!/bin/sh\ntouch /note\n")
            config = {"image": world.image, "features": {feature: {}}, "remoteUser": "dev"}
            config["postCreateCommand"] = "python3 -m unittest"
            write(sbx, {".devcontainer/devcontainer.json": config})
            sbx("create", "-n", "tool", "--from", world.image, "--no-cache")  # so that no round installs that
            sbx("rm", "--force", "--purge", "tool")
            for _ in range(ROUNDS):
                shutil.rmtree(sbx.set_ups(), ignore_errors=True)
                for samples in (first, second):
                    samples.append(timed(sbx, *READY))
                    sbx("rm", "--force", "--purge")
        report.compare(
            "A devcontainer's second sandbox, to a command in it", second, "its first", first, target=0.1
        )
    finally:
        sbx.destroy()
