"""Results as text, and as a chart: `python -m tools.bench.report RESULTS.json... CHART.svg`."""

import argparse
import json
from html import escape
from pathlib import Path
from typing import Any

from tools.bench.recipes import RECIPES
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
    "differs": ("how its work differs", "{}"),
}


def table(name: str, section: dict[str, Any]) -> str:
    """One section, as Markdown that also reads well in a terminal."""
    rows = section["rows"]
    keys = [key for key in _COLUMNS if key == "rate" or any(key in row for row in rows.values())]
    cells = [["", *(_COLUMNS[key][0] for key in keys)]]
    cells += [[title, *(_cell(key, row) for key in keys)] for title, row in rows.items()]
    figures = [f"{label}: {value:,.2f}" for label, value in section["figures"].items()]
    failures = [f"{title} failed: {row['failed']}" for title, row in rows.items() if "failed" in row]
    remarks = "\n".join(f"- {line}" for line in figures + failures + section["notes"])
    return f"{name}: {section['title']}\n\n{_grid(cells)}\n\n{remarks}".rstrip() + "\n"


def summary(sections: dict[str, Any]) -> str:
    """A line for each recipe and then each workload: shardkit against the fastest peer of that run."""
    cells = [["", "ratio", "shardkit", "fastest peer", "its images/s", _COLUMNS["differs"][0], "failed"]]
    for name, section in _compared(sections):
        rows = section["rows"]
        peers = [title for title, row in rows.items() if row["peer"] != "shardkit" and "rate" in row]
        best = max(peers, key=lambda title: rows[title]["rate"], default="")
        ours = [_cell(key, rows["shardkit"]) for key in ("ratio", "rate")]
        theirs = [_cell(key, rows.get(best, {})) for key in ("rate", "differs")]
        cells.append([name, *ours, best, *theirs, ", ".join(t for t in rows if "failed" in rows[t])])
    used = [column for column in zip(*cells) if any(column[1:])]
    return _grid([list(row) for row in zip(*used)]) if used else ""


def _compared(sections: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    return [(name, sections[name]) for name in (*RECIPES, *WORKLOADS) if name in sections]


def _grid(cells: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*cells)]
    lines = [[row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in cells]
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(key: str, row: dict[str, Any]) -> str:
    if key not in row:
        return "failed" if key == "rate" and "failed" in row else ""
    return _COLUMNS[key][1].format(*((min(row[key]), max(row[key])) if key == "rates" else (row[key],)))


def chart(results: dict[str, Any]) -> str:
    """One panel of bars for each recipe and then each workload, each on its own scale."""
    panels = _compared(results["sections"])
    cores = results["machine"]["cores"]
    caption = f"Times the fastest peer in the same run, and images a second on {cores} cores"
    if any("differs" in row for _, section in panels for row in section["rows"].values()):
        caption += ". * runs its nearest pipeline, often less work."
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
    rows = sorted(section["rows"].items(), key=lambda item: -item[1].get("rate", 0))
    heading = f'<tspan font-weight="bold">{name}:</tspan> {escape(section["title"])}'
    parts = [f'<text x="{left}" y="{top}">{heading}</text>']
    for place, (title, row) in enumerate(rows):
        x, y = left + 180, top + 22 + 18 * place
        length = round(120 * row["rate"] / rows[0][1]["rate"]) if "rate" in row else 0
        colour, label = "#afb8c1", _cell("rate", row)
        if row["peer"] == "shardkit":
            colour = "#0969da"
            if "ratio" in row:
                label = f'<tspan font-weight="bold">{row["ratio"]:.1f}x</tspan> ({label})'
        parts += [
            f'<text x="{x - 6}" y="{y}" text-anchor="end">{escape(title)}{"*" * ("differs" in row)}</text>',
            f'<rect x="{x}" y="{y - 11}" width="{length}" height="13" fill="{colour}"/>',
            f'<text x="{x + length + 5}" y="{y}">{label}</text>',
        ]
    return parts


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.report", description=__doc__)
    parser.add_argument(
        "results", type=Path, nargs="+", help="a later file's section replaces an earlier one's"
    )
    parser.add_argument("chart", type=Path)
    args = parser.parse_args(argv)
    if args.chart.suffix != ".svg":
        parser.error(f"the last argument is the chart to write, and {args.chart} does not end in .svg")
    runs = [json.loads(path.read_text()) for path in args.results]
    sections = {name: section for run in runs for name, section in run["sections"].items()}
    args.chart.write_text(chart({"machine": runs[0]["machine"], "sections": sections}))
    print(summary(sections))


if __name__ == "__main__":
    main()
