# /// script
# dependencies = ["matplotlib"]
# ///
"""Draws performance.svg from the tables of performance.md. Run it with `uv run docs/draw_performance.py`."""

import re
from pathlib import Path

from matplotlib import pyplot

PAGE = Path(__file__).with_name("performance.md")
ROW = re.compile(r"^\| (.+?) \| .+? \| (.+?): .+? \| ([\d.]+) \| ([≤≥]) ([\d.]+)(?:, \S+)? \|$", re.M)


def shortfalls() -> dict[str, float]:
    """Each ratio against its target, turned so that more than 1 is a miss."""
    found = {}
    for measure, beside, ratio, sign, target in ROW.findall(PAGE.read_text().replace("`", "")):
        quotient = float(ratio) / float(target)
        found[f"{measure} / {beside}"] = quotient if sign == "≤" else 1 / quotient
    return dict(sorted(found.items(), key=lambda each: each[1]))


def main() -> None:
    rows = shortfalls()
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "sbx", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(9, 0.23 * len(rows) + 0.8), layout="constrained")
    colours = ["#d55e00" if each > 1 else "#0072b2" for each in rows.values()]
    axes.barh(list(rows), list(rows.values()), color=colours)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("Cost as a multiple of the target. A bar past the line is a miss.")
    axes.margins(y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
