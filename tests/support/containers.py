"""A small Python project with a devcontainer, and a stand-in model for Claude Code to run a command in it."""

import contextlib
import json
from types import SimpleNamespace

from tests.support import models, registry
from tests.support.upstream import Internet

KEY = "made-up-key-0123456789abcdef0123"
TESTS = """import unittest

from cart import total


class Total(unittest.TestCase):
    def test_it_adds(self):
        self.assertEqual(total([2, 3]), 5)
"""


@contextlib.contextmanager
def world_of(sbx):
    with Internet(sbx.top / "internet") as internet:
        server = registry.Registry(internet, sbx.top / "registry")
        image = server.push_image("python", registry.layer(sbx, "python"))
        model = models.Anthropic(internet)
        sbx.env["ANTHROPIC_API_KEY"] = KEY
        sbx.init_repository()

        def configure():
            sbx.configure(f'allow = ["{registry.HOST}"]\n{internet.config()}')

        configure()
        write(sbx, {"cart.py": "total = sum\n", "test_cart.py": TESTS})
        yield SimpleNamespace(
            sbx=sbx, internet=internet, registry=server, image=image, model=model, configure=configure
        )


def write(sbx, files):
    for name, content in files.items():
        (sbx.project / name).parent.mkdir(exist_ok=True)
        (sbx.project / name).write_text(content if isinstance(content, str) else json.dumps(content))


def claude_runs(world, command, *flags):
    """Returns what the command printed, after checking that the project's tests pass where it ran."""
    model = world.model
    model.script = [models.shell(command), models.shell("test -e /.dockerenv && python3 -m unittest")]
    model.results = []
    done = world.sbx("run", "claude", *flags, "--", "-p", "Do it")
    assert "All done." in done.stdout and model.keys == {KEY}
    assert "Ran 1 test" in model.results[1] and "OK" in model.results[1]
    return model.results[0]
