"""Draws the comparison's medians as an SVG bar chart, one panel for each workload.

    python benchmarks/chart.py comparison.json [--out docs/images/cpu.svg]

`python -m benchmarks compare --save comparison.json` writes that file.
"""

import argparse
import json
from html import escape
from pathlib import Path

NAMES = {
    "roundel": "Roundel",
    "maf": "Agent Framework",
    "pydantic_ai": "Pydantic AI",
    "agno": "Agno",
    "langgraph": "LangGraph",
    "floor": "bare relay",
}
DEFAULT_PATH = Path(__file__).parents[1] / "docs/images/cpu.svg"
COLUMNS, PANEL, LABEL, BAR, ROW = 2, 400, 120, 220, 20
# A page's theme need not be the system's, so the chart brings its own background.
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 } .title { font-weight: 600 }
.page { fill: #fff } .peer { fill: #8c959f } .ours { fill: #0969da }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .page { fill: #0d1117 } .peer { fill: #6e7681 } .ours { fill: #4493f8 }
}
"""
Medians = dict[str, dict[str, float]]  # target -> workload -> CPU ms


def panel(workload: str, medians: Medians) -> list[str]:
    """Cheapest first, on a linear scale from zero. A target that failed the workload comes last, with no bar."""
    costs = {name: row[workload] for name, row in medians.items() if workload in row}
    marks = [f'<text class="title">{escape(workload)}</text>']
    for place, name in enumerate(sorted(medians, key=lambda name: costs.get(name, float("inf"))), 1):
        y, width = place * ROW, costs.get(name, 0) / max(costs.values()) * BAR
        figure = f"{costs[name]:,.{1 if costs[name] >= 10 else 2}f}" if name in costs else "fails"
        kind = "ours" if name == "roundel" else "peer"
        marks += [
            f'<text x="{LABEL - 8}" y="{y}" text-anchor="end">{escape(NAMES.get(name, name))}</text>',
            f'<rect class="{kind}" x="{LABEL}" y="{y - 11}" width="{width:.1f}" height="13"/>',
            f'<text x="{LABEL + width + 6:.1f}" y="{y}">{figure}</text>',
        ]
    return marks


def draw(medians: Medians, path: Path = DEFAULT_PATH) -> None:
    workloads = list(dict.fromkeys(workload for row in medians.values() for workload in row))
    title, tall = "Server CPU per run, in ms. Less is better. Each panel has its own scale.", (len(medians) + 2) * ROW
    width, height = COLUMNS * PANEL + 16, 44 + tall * -(-len(workloads) // COLUMNS)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" viewBox="0 0 {width} {height}" role="img">',
        f"<title>{title}</title><style>{STYLE}</style>",
        f'<rect class="page" width="100%" height="100%" rx="6"/><text x="16" y="26">{title}</text>',
    ]
    for place, workload in enumerate(workloads):
        x, y = 16 + place % COLUMNS * PANEL, 60 + place // COLUMNS * tall
        lines += [f'<g transform="translate({x} {y})">', *panel(workload, medians), "</g>"]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([*lines, "</svg>\n"]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("medians", type=Path)
    parser.add_argument("--out", type=Path, default=DEFAULT_PATH)
    args = parser.parse_args()
    draw(json.loads(args.medians.read_text()), args.out)
