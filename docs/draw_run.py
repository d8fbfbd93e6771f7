"""Makes run.svg from a real run of Claude Code in a real guest. Only the model is a stand-in.

From the top of the checkout: .venv/bin/python -m docs.draw_run
"""

import shlex
from itertools import groupby
from pathlib import Path
from xml.etree import ElementTree

import pexpect

from tests.support import models
from tests.support.cli import CACHE, Sbx
from tests.support.screen import Window
from tests.support.upstream import Internet

COMMANDS = (
    "sbx run claude -- -p 'Say in the README how to run it'",
    "sbx exec -- printenv ANTHROPIC_API_KEY",
    "sbx exec -- docker ps",
    "sbx exec -- curl https://example.com",
)
ROWS, COLUMNS = 60, 122
WIDTH, HEIGHT, MARGIN = 8.4, 18, 16
BACKGROUND = "16181d"
COLOURS = {"default": "d8dbe2", "red": "ef6b73", "green": "8cc474", "brown": "e2b86b", "cyan": "5ccfe6"}


def colour(name):
    name = COLOURS.get(name.removeprefix("bright"), name)
    return f"#{name if set(name) <= set('0123456789abcdef') else COLOURS['default']}"


def draw(screen, rows, title):
    def add(parent, tag, **attributes):
        spelled = {key.replace("_", "-"): str(value) for key, value in attributes.items()}
        return ElementTree.SubElement(parent, tag, spelled)

    size = {"width": round(screen.columns * WIDTH + 2 * MARGIN), "height": rows * HEIGHT + 2 * MARGIN}
    svg = add(ElementTree.Element(""), "svg", xmlns="http://www.w3.org/2000/svg", font_size=14, **size)
    svg.set("viewBox", "0 0 {width} {height}".format(**size))
    svg.set("font-family", "ui-monospace, Menlo, Consolas, 'DejaVu Sans Mono', monospace")
    add(svg, "title").text = title
    add(svg, "rect", rx=8, fill=f"#{BACKGROUND}", **size)
    for row in range(rows):
        cells = screen.buffer[row]
        # Each run of text gets its own place and length, so that columns line up in any font.
        looks = [(cells[at].fg, cells[at].bold, cells[at].reverse) for at in range(screen.columns)]
        for (fg, bold, reverse), run in groupby(range(screen.columns), looks.__getitem__):
            columns = list(run)
            text = "".join(cells[at].data for at in columns).rstrip().replace(" ", "\u00a0")
            x, y = round(MARGIN + columns[0] * WIDTH, 1), MARGIN + row * HEIGHT + 13
            if reverse:
                add(
                    svg,
                    "rect",
                    x=x,
                    y=y - 14,
                    width=round(len(columns) * WIDTH, 1),
                    height=HEIGHT,
                    fill=colour(fg),
                )
            if text:
                fill = colour(BACKGROUND if reverse else fg)
                piece = add(svg, "text", x=x, y=y, fill=fill, textLength=round(len(text) * WIDTH, 1))
                piece.text, piece.tail = text, "\n"
                if bold:
                    piece.set("font-weight", "bold")
    return ElementTree.tostring(svg, encoding="unicode")


def shell(sbx):
    env = sbx.env | {"PS1": "\\n$ ", "BASH_FUNC_sbx%%": f'() {{ {shlex.join(sbx.command)} "$@"; }}'}
    how = {"encoding": "utf-8", "dimensions": (ROWS, COLUMNS)}
    return pexpect.spawn("bash", ["--norc"], cwd=sbx.project, env=env, **how)


def draw_session(sbx, commands, title, timeout):
    with Window(shell(sbx)) as window:
        for command in commands:
            window.wait(r"^\$\s*\Z", timeout=timeout)
            window.submit(command)
        window.wait(r"^\$\s*\Z")
        print(window.text)
        return draw(window.screen, len(window.text.rstrip().splitlines()) - 1, title)


def main():
    sbx = Sbx(CACHE)
    try:
        sbx.init_repository()
        with Internet(sbx.top / "internet") as internet:
            model = models.Anthropic(internet)
            model.script = [models.shell("echo 'Run it with docker compose up.' >> README.md")]
            model.answer = "The README now says how to run the shop."
            sbx.configure(internet.config())
            sbx("secret", "set", "anthropic", input="made-up-key-for-the-picture")
            title = "sbx run claude: the real agent in a real sandbox, with a scripted model"
            picture = draw_session(sbx, COMMANDS, title, timeout=1000)
        Path(__file__).with_name("run.svg").write_text(picture)
    finally:
        sbx.destroy()


if __name__ == "__main__":
    main()
