"""Results as text, and as a chart: `python -m tools.bench.report RESULTS.json CHART.svg`."""

import argparse
import json
from html import escape
from pathlib import Path
from typing import Any

from tools.bench.workloads import WORKLOADS

_COLUMNS = {
    "workers": ("workers", "{}"),
    "rate": ("images/s", "{:,.0f}"),
    "rates": ("laps", "{0:,.0f} to {1:,.0f}"),
    "cpu_us": ("CPU µs", "{:,.0f}"),
    "memory_mb": ("peak MB", "{:,.0f}"),
    "first_batch": ("first batch s", "{:.1f}"),
    "reads": ("reads", "{:,.0f}"),
    "read_mb": ("MB read", "{:,.0f}"),
    "ratio": ("ratio", "{:.2f}x"),
}


def table(name: str, section: dict[str, Any]) -> str:
    """One section, as Markdown that also reads well in a terminal."""
    rows = section["rows"]
    keys = [key for key in _COLUMNS if any(key in row for row in rows.values())]
    cells = [["", *(_COLUMNS[key][0] for key in keys)]]
    cells += [[title, *(_cell(key, row.get(key)) for key in keys)] for title, row in rows.items()]
    widths = [max(map(len, column)) for column in zip(*cells)]
    lines = [[row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in cells]
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    figures = [f"{label}: {value:,.2f}" for label, value in section["figures"].items()]
    grid = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    remarks = "\n".join(f"- {line}" for line in figures + section["notes"])
    return f"{name}: {section['title']}\n\n{grid}\n\n{remarks}".rstrip() + "\n"


def _cell(key: str, value: Any) -> str:
    if value is None:
        return ""
    return _COLUMNS[key][1].format(*((min(value), max(value)) if key == "rates" else (value,)))


def chart(results: dict[str, Any]) -> str:
    """One panel of bars a workload, each on its own scale."""
    panels = [(name, section) for name, section in results["sections"].items() if name in WORKLOADS]
    caption = f"Images a second on {results['machine']['cores']} cores, and the ratio to the fastest peer"
    parts, top = [f'<text x="16" y="24">{caption}</text>'], 54
    for pair in (panels[at : at + 2] for at in range(0, len(panels), 2)):
        for column, (name, section) in enumerate(pair):
            parts += _panel(name, section, 16 + 420 * column, top)
        top += 38 + 18 * max(len(section["rows"]) for _, section in pair)
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="850" height="{top - 20}" role="img" '
            'font-family="sans-serif" font-size="12" fill="#24292f">',
            f"<title>{caption}</title>",
            '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
            *parts,
            "</svg>\n",
        ]
    )


def _panel(name: str, section: dict[str, Any], left: int, top: int) -> list[str]:
    rows = sorted(section["rows"].items(), key=lambda item: -item[1]["rate"])
    heading = f'<tspan font-weight="bold">{name}:</tspan> {escape(section["title"])}'
    parts = [f'<text x="{left}" y="{top}">{heading}</text>']
    for place, (title, row) in enumerate(rows):
        x, y, length = left + 156, top + 22 + 18 * place, round(160 * row["rate"] / rows[0][1]["rate"])
        ours = row["peer"] == "shardkit"
        ratio = f" ({row['ratio']:.1f}x)" if ours and "ratio" in row else ""
        colour = "#0969da" if ours else "#afb8c1"
        parts += [
            f'<text x="{x - 6}" y="{y}" text-anchor="end">{escape(title)}</text>',
            f'<rect x="{x}" y="{y - 11}" width="{length}" height="13" fill="{colour}"/>',
            f'<text x="{x + length + 5}" y="{y}">{row["rate"]:,.0f}{ratio}</text>',
        ]
    return parts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tools.bench.report", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    args = parser.parse_args()
    args.chart.write_text(chart(json.loads(args.results.read_text())))
