"""Times everyday work on each mount tool from a cold mount, and checks every result."""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path

from benchmarks import cli, report, transfers
from benchmarks.tools import TOOLS
from benchmarks.trial import Conditions, Result, run
from benchmarks.workloads import WORKLOADS


def measure(args: argparse.Namespace) -> None:
    conditions, failed = Conditions(args.scale, args.slow_tail, args.hierarchical, args.tls), False
    for name in args.only:
        workload = WORKLOADS[name]
        # Write-back changes nothing for work that only reads.
        usual = [tool for tool in TOOLS if TOOLS[tool].is_installed and (workload.changes or tool != "lakemount-wb")]
        tools = args.tools or usual
        rounds = [[run(workload.job, TOOLS[tool], conditions, args.limit) for tool in tools] for _ in range(args.runs)]
        for tool, results in zip(tools, zip(*rounds, strict=True), strict=True):
            result = typical(results)
            failed |= "error" in result and not TOOLS[tool].is_peer
            print(f"{name:21} {tool:16} {describe(result)}", flush=True)
            if args.json:
                with args.json.open("a") as file:
                    print(json.dumps({"workload": name, "tool": tool, **asdict(conditions), **result}), file=file)
    sys.exit(failed)


def typical(results: tuple[Result, ...]) -> Result:
    """The first failure, or else the run with the median time."""
    failures = [result for result in results if "error" in result]
    return failures[0] if failures else sorted(results, key=lambda result: result["seconds"])[len(results) // 2]


def describe(result: Result) -> str:
    if "error" in result:
        return f"FAILED {result['error']}"
    return (
        f"{result['seconds']:7.2f} s  cpu {result['cpu']:5.1f} s  peak {result['peak_mib']:5.0f} MiB  "
        f"{sum(result['requests'].values()):6} requests  "
        f"down {result['down_mib']:6.0f} MiB  up {result['up_mib']:5.0f} MiB"
    )


def summarize(args: argparse.Namespace) -> None:
    rows = report.load(args.results)
    print(report.table(rows))
    if args.chart:
        args.chart.write_text(report.chart(rows))


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    commands = parser.add_subparsers(required=True)

    command = commands.add_parser("run", help="measure; the tools take turns")
    command.set_defaults(action=measure)
    command.add_argument("--tools", nargs="+", choices=TOOLS, help="by default, all that are on PATH")
    command.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), metavar="WORKLOAD")
    command.add_argument("--runs", type=int, default=1, help="the run with the median time counts")
    command.add_argument("--scale", type=float, default=1.0, help="multiplies each workload's size")
    tail = "this share of requests, or one in a hundred, takes ten times as long"
    command.add_argument("--slow-tail", type=float, nargs="?", const=0.01, default=0.0, metavar="SHARE", help=tail)
    command.add_argument("--hierarchical", action="store_true", help="use a Data Lake account")
    command.add_argument("--tls", action="store_true", help="reach the service by HTTPS")
    command.add_argument("--limit", type=float, default=120, help="seconds for one run")
    command.add_argument("--json", type=Path, help="append each result to this file as a line")

    command = commands.add_parser("report", help="print results as a Markdown table")
    command.set_defaults(action=summarize)
    command.add_argument("results", type=Path, help="a file from run --json; a later line replaces an earlier one")
    command.add_argument("--chart", type=Path, help="also write an SVG chart here")

    command = commands.add_parser("list", help="describe the workloads")
    command.set_defaults(action=lambda _: [print(f"{name:21} {it.summary}") for name, it in WORKLOADS.items()])

    transfers.add_options(commands.add_parser("transfers", help="measure `lakemount fs` and dbutils"))
    cli.add_options(commands.add_parser("cli", help="measure every command, on a small host and a large one"))

    args = parser.parse_args()
    args.action(args)


if __name__ == "__main__":
    main()
