"""Draws the comparison's medians as an SVG bar chart, with a panel for each workload.

    python benchmarks/chart.py comparison.json [--out docs/images/cpu.svg]

`python -m benchmarks compare --save comparison.json` writes that file.
"""

import json
import math
from html import escape
from pathlib import Path

from common import argument_parser

NAMES = {
    "roundel": "Roundel",
    "ai_sdk": "Vercel AI SDK",
    "maf": "Agent Framework",
    "pydantic_ai": "Pydantic AI",
    "agno": "Agno",
    "langgraph": "LangGraph",
    "floor": "bare relay",
}
DEFAULT_PATH = Path(__file__).parents[1] / "docs/images/cpu.svg"
TITLE = "Server CPU per run, in ms. Less is better. Each panel has its own scale."
COLUMNS = 2
PANEL_WIDTH = 400
LABEL_WIDTH = 120
LONGEST_BAR = 220
ROW_HEIGHT = 20
# A page's theme need not be the system's, so the chart brings its own background.
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 } .title { font-weight: 600 }
.page { fill: #fff } .peer { fill: #8c959f } .ours { fill: #0969da }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .page { fill: #0d1117 } .peer { fill: #6e7681 } .ours { fill: #4493f8 }
}
"""
Medians = dict[str, dict[str, float]]
"""By contestant, and then by workload."""


def figure(cost: float | None) -> str:
    if cost is None:
        return "fails"
    if cost >= 10:
        return f"{cost:,.1f}"
    return f"{cost:.2f}"


def panel(workload: str, medians: Medians) -> list[str]:
    """Cheapest first, on a linear scale from zero. A contestant that failed the workload comes last, with no bar."""
    costs = {name: row[workload] for name, row in medians.items() if workload in row}
    ranking = sorted(medians, key=lambda name: costs.get(name, math.inf))
    marks = [f'<text class="title">{escape(workload)}</text>']
    for place, name in enumerate(ranking, 1):
        y = place * ROW_HEIGHT
        width = costs.get(name, 0) / max(costs.values()) * LONGEST_BAR
        style = "ours" if name == "roundel" else "peer"
        marks += [
            f'<text x="{LABEL_WIDTH - 8}" y="{y}" text-anchor="end">{escape(NAMES.get(name, name))}</text>',
            f'<rect class="{style}" x="{LABEL_WIDTH}" y="{y - 11}" width="{width:.1f}" height="13"/>',
            f'<text x="{LABEL_WIDTH + width + 6:.1f}" y="{y}">{figure(costs.get(name))}</text>',
        ]
    return marks


def draw(medians: Medians, path: Path = DEFAULT_PATH) -> None:
    workloads = list(medians["roundel"])
    panel_height = (len(medians) + 2) * ROW_HEIGHT
    width = COLUMNS * PANEL_WIDTH + 16
    height = 44 + panel_height * math.ceil(len(workloads) / COLUMNS)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" viewBox="0 0 {width} {height}" role="img">',
        f"<title>{TITLE}</title><style>{STYLE}</style>",
        f'<rect class="page" width="100%" height="100%" rx="6"/><text x="16" y="26">{TITLE}</text>',
    ]
    for place, workload in enumerate(workloads):
        row, column = divmod(place, COLUMNS)
        x = 16 + column * PANEL_WIDTH
        y = 60 + row * panel_height
        lines += [f'<g transform="translate({x} {y})">', *panel(workload, medians), "</g>"]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([*lines, "</svg>\n"]))


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("medians", type=Path)
    parser.add_argument("--out", type=Path, default=DEFAULT_PATH)
    args = parser.parse_args()
    draw(json.loads(args.medians.read_text()), args.out)
