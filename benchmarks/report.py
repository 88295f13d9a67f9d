"""Results as a Markdown table and an SVG chart."""

import json
import math
from dataclasses import dataclass, field
from html import escape
from pathlib import Path

from benchmarks.tools import TOOLS
from benchmarks.trial import Result
from benchmarks.workloads import WORKLOADS, Workload

COLOURS = {"lakemount": "#1f6feb", "lakemount-wb": "#bf6a02"}


@dataclass
class Row:
    label: str
    workload: Workload
    seconds: dict[str, float | None] = field(default_factory=dict)
    """By tool, with None for a failure."""

    def best(self, tools: list[str]) -> float | None:
        return min(filter(None, map(self.seconds.get, tools)), default=None)

    def speed_up(self, tool: str) -> float | None:
        """Over the fastest peer that is at least as durable."""
        needs_durable = self.workload.stores_bytes and TOOLS[tool].durable
        peers = [name for name, peer in TOOLS.items() if peer.is_peer and (peer.durable or not needs_durable)]
        ours, theirs = self.seconds.get(tool), self.best(peers)
        return theirs / ours if ours and theirs else None


def load(path: Path) -> list[Row]:
    rows: dict[str, Row] = {}
    for result in map(json.loads, path.read_text().splitlines()):
        row = Row(_label(result), WORKLOADS[result["workload"]])
        rows.setdefault(row.label, row).seconds[result["tool"]] = None if "error" in result else result["seconds"]
    order = list(WORKLOADS.values())
    return sorted(rows.values(), key=lambda row: order.index(row.workload))


def _label(result: Result) -> str:
    notes = {
        f"scale {result['scale']:g}": result["scale"] != 1,
        "TLS": result["tls"],
        "slow tail": result["slow_tail"],
        "Data Lake": result["hierarchical"],
    }
    return ", ".join([result["workload"], *(note for note, applies in notes.items() if applies)])


def table(rows: list[Row]) -> str:
    """Seconds for each tool. A peer is shown at the faster of its settings."""
    peers = sorted({TOOLS[tool].program for row in rows for tool in row.seconds if TOOLS[tool].is_peer})

    def cell(row: Row, tools: list[str]) -> str:
        if not any(tool in row.seconds for tool in tools):
            return ""
        seconds, times = row.best(tools), row.speed_up(tools[0]) if tools[0] in COLOURS else None
        return "failed" if seconds is None else f"{seconds:.2f} s" + (f" (**{times:.1f}×**)" if times else "")

    columns = [[tool] for tool in COLOURS] + [[tool for tool in TOOLS if TOOLS[tool].program == p] for p in peers]
    lines = [["Workload", "What it does", "lakemount", "`--write-back`", *peers], ["---"] * 2 + ["--:"] * len(columns)]
    lines += [[f"`{row.label}`", row.workload.summary, *(cell(row, tools) for tools in columns)] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def chart(rows: list[Row]) -> str:
    """A bar for each speed-up, on a logarithmic scale that starts from the peer's speed."""
    bars = [(row, tool, times) for row in rows for tool in COLOURS if (times := row.speed_up(tool))]
    bars.sort(key=lambda bar: -bar[2])
    doublings = [math.log2(times) for _, _, times in bars]
    low, high = math.floor(min([0.0, *doublings])), math.ceil(max([1.0, *doublings]))
    width, left, top, step = 820, 270, 60, 18
    bottom = top + step * len(bars)

    def x(times: float) -> float:
        return left + (math.log2(times) - low) / (high - low) * (width - left - 50)

    def text(at: float, y: float, words: str, anchor: str = "start") -> str:
        return f'<text x="{at:.0f}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'

    title = "Times as fast as the fastest peer that is as durable, against a modelled service"
    parts = [f"<title>{title}</title>", '<rect width="100%" height="100%" fill="#fff"/>', text(16, 24, title)]
    for power in range(low, high + 1):
        at, colour = x(2**power), "#d0d7de" if power else "#24292f"
        parts.append(f'<path d="M{at:.0f} {top - 4}V{bottom}" stroke="{colour}"/>')
        parts.append(text(at, top - 10, f"{2**power:g}×", "middle"))
    for index, (row, tool, times) in enumerate(bars):
        y, (start, end) = top + index * step, sorted([x(1), x(times)])
        label = row.label + ("" if TOOLS[tool].durable else ", write-back")
        parts.append(
            f'<rect x="{start:.0f}" y="{y + 2}" width="{end - start:.0f}" height="13" fill="{COLOURS[tool]}"/>'
        )
        parts += [text(left - 10, y + 13, label, "end"), text(end + 5, y + 13, f"{times:.1f}×")]
    style = 'font-family="sans-serif" font-size="12" fill="#24292f"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {bottom + 12}" role="img" {style}>'
    return "\n".join([opening, *parts, "</svg>", ""])
