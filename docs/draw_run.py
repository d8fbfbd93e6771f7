"""Makes run.svg from a real run of Claude Code in a real guest. Only the model is a stand-in.

From the top of the checkout: .venv/bin/python -m docs.draw_run
"""

from itertools import groupby
from pathlib import Path
from xml.etree import ElementTree

from tests.support import models
from tests.support.cli import CACHE, Sbx
from tests.support.screen import Window
from tests.support.upstream import Internet

ROWS, COLUMNS = 40, 104
WIDTH, HEIGHT, MARGIN = 8.4, 18, 16
BACKGROUND = "16181d"
COLOURS = {"default": "d8dbe2", "red": "ef6b73", "green": "8cc474", "brown": "e2b86b", "cyan": "5ccfe6"}


def colour(name):
    name = COLOURS.get(name.removeprefix("bright"), name)
    return f"#{name if set(name) <= set('0123456789abcdef') else COLOURS['default']}"


def draw(screen, rows):
    def add(parent, tag, **attributes):
        spelled = {key.replace("_", "-"): str(value) for key, value in attributes.items()}
        return ElementTree.SubElement(parent, tag, spelled)

    size = {"width": round(COLUMNS * WIDTH + 2 * MARGIN), "height": rows * HEIGHT + 2 * MARGIN}
    svg = add(ElementTree.Element(""), "svg", xmlns="http://www.w3.org/2000/svg", font_size=14, **size)
    svg.set("viewBox", "0 0 {width} {height}".format(**size))
    svg.set("font-family", "ui-monospace, Menlo, Consolas, 'DejaVu Sans Mono', monospace")
    add(svg, "title").text = "sbx run claude: the real agent in a real sandbox, with a scripted model"
    add(svg, "rect", rx=8, fill=f"#{BACKGROUND}", **size)
    for row in range(rows):
        cells = screen.buffer[row]
        # Each run of text gets its own place and length, so that columns line up in any font.
        for (fg, bold), run in groupby(range(COLUMNS), lambda at: (cells[at].fg, cells[at].bold)):  # noqa: B023
            columns = list(run)
            text = "".join(cells[at].data for at in columns).rstrip().replace(" ", "\u00a0")
            if text:
                x, y = round(MARGIN + columns[0] * WIDTH, 1), MARGIN + row * HEIGHT + 13
                piece = add(svg, "text", x=x, y=y, fill=colour(fg), textLength=round(len(text) * WIDTH, 1))
                piece.text, piece.tail = text, "\n"
                if bold:
                    piece.set("font-weight", "bold")
    return ElementTree.tostring(svg, encoding="unicode")


def main():
    sbx = Sbx(CACHE)
    try:
        sbx.init_repository()
        with Internet(sbx.top / "internet") as internet:
            model = models.Anthropic(internet)
            commands = (
                "echo $ANTHROPIC_API_KEY | cut -c1-60",
                "docker --version",
                "curl -s https://example.com",
            )
            model.script = [models.shell(command) for command in commands]
            model.answer = "I have my own Docker and a placeholder for the key. example.com is not allowed."
            sbx.configure(internet.config())
            sbx("secret", "set", "anthropic", input="made-up-key-for-the-picture")
            with Window(sbx.terminal("run", "claude", dimensions=(ROWS, COLUMNS))) as window:
                window.wait("bypass permissions on", timeout=1000)
                window.submit("What can you reach from here?")
                window.wait("is not allowed\\.$")
                for _ in range(20):
                    window.read()
                print(window.text)
                picture = draw(window.screen, len(window.text.rstrip().splitlines()))
        Path(__file__).with_name("run.svg").write_text(picture)
    finally:
        sbx.destroy()


if __name__ == "__main__":
    main()
