"""Results as a table, as JSON and as a chart."""

import dataclasses
import json
import statistics
from pathlib import Path
from typing import Any

from fastconv.bench.libraries import PEERS
from fastconv.bench.measure import ALGORITHMS, FULL_PRECISION, ONE_THREAD, OURS, Hardware, Result

LEGEND = """\
Times are in ms. The ratio is the fastest rival's time over fastconv's. The limit is the FMA peak or the memory
bandwidth, whichever binds direct sums; fewer multiplications, or data that stays in cache, can pass 100%."""
AUTO = "auto against the best forced algorithm"


def summary(results: list[Result]) -> dict[str, dict[str, Any]]:
    """For each comparison that ran: the geometric mean, the worst case, and how many cases are level or better."""
    peers = [peer for peer in PEERS if any(peer in result.seconds for result in results)]
    heavy = [result for result in results if result.limit == "FMA" and result.seconds[OURS] > 1e-3]
    comparisons = [
        ("against the fastest peer", results, peers if len(peers) > 1 else []),
        *((f"against {peer}", results, [peer]) for peer in peers),
        ("against one thread", results, [ONE_THREAD]),
        ("against one thread, calls over 1 ms not bound by memory", heavy, [ONE_THREAD]),
        ("against full precision", results, [FULL_PRECISION]),
        (AUTO, results, list(ALGORITHMS)),
    ]
    figures = {}
    for title, chosen, rivals in comparisons:
        ratios = sorted((ratio, result.case) for result in chosen if (ratio := result.ratio_to(*rivals)))
        if ratios:
            level = 1 / 1.1 if title == AUTO else 1
            figures[title] = {
                "cases": len(ratios),
                "geometric_mean": statistics.geometric_mean(ratio for ratio, _ in ratios),
                "worst": ratios[0][0],
                "worst_case": ratios[0][1],
                "share_level": statistics.mean(ratio >= level for ratio, _ in ratios),
            }
    return figures


def _heading(machine: Hardware) -> str:
    peaks = ", ".join(f"{peak / 1e9:.0f} GFLOP/s in {dtype}" for dtype, peak in machine.peaks.items())
    return (
        f"{machine.config['instruction set']}, threads: {machine.config['threads']}; "
        f"FMA peak {peaks}; memory bandwidth {machine.bandwidth / 1e9:.0f} GB/s"
    )


def milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e3:.0f}" if seconds >= 0.09995 else f"{seconds * 1e3:#.3g}"


def _table(results: list[Result]) -> list[str]:
    names = [OURS, *PEERS, ONE_THREAD, FULL_PRECISION, *ALGORITHMS]
    names = [name for name in names if any(name in result.seconds for result in results)]
    rows = [[*names, "ratio", "algorithm", "of limit", "case"]]
    for result in results:
        times = [milliseconds(result.seconds.get(name)) for name in names]
        ratio = "FAILED" if result.faults else f"{result.ratio:.2f}x" if result.ratio else "-"
        share = f"{result.share_of_limit:.0%} {result.limit:6}" if result.limit else "-"
        rows.append([*times, ratio, result.ways.get(OURS) or "-", share, result.case])
    return aligned(rows)


def aligned(rows: list[list[str]]) -> list[str]:
    """Columns to the right, but for the last."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)][:-1]
    return ["  ".join([*map(str.rjust, row, widths), row[-1]]) for row in rows]


def text(machine: Hardware, results: list[Result]) -> str:
    """The report for a terminal."""
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions.items())
    lines = [versions, _heading(machine), LEGEND, "", *_table(results), ""]
    lines += [f"{result.case}: {message}" for result in results for message in result.faults + result.notes]
    for result in results:
        lines += [
            f"{result.case}: {name} peaks at {peak >> 20} MiB, of which its imports take {imports >> 20}"
            for name, (peak, imports) in result.training_bytes.items()
        ]
    for title, figures in summary(results).items():
        lines.append(
            f"{title}: geometric mean {figures['geometric_mean']:.2f}x; "
            f"{figures['share_level']:.1%} of {figures['cases']} {'within 10%' if title == AUTO else 'at 1x or more'}; "
            f"worst {figures['worst']:.2f}x ({figures['worst_case']})"
        )
    return "\n".join(lines)


def as_json(machine: Hardware, method: dict[str, object], results: list[Result]) -> str:
    """Every figure, with times in seconds."""
    cases = [dataclasses.asdict(result) | {"ratio": result.ratio} for result in results]
    whole = {"machine": dataclasses.asdict(machine), "method": method, "summary": summary(results), "cases": cases}
    return json.dumps(whole, indent=2) + "\n"


def plot(machine: Hardware, results: list[Result], path: Path) -> None:
    """Draw a bar for each case, from 1x to its ratio."""
    from matplotlib.figure import Figure

    shown = [(result, ratio) for result in results if (ratio := result.ratio)]
    figure = Figure(figsize=(11, 1.3 + 0.26 * len(shown)), layout="constrained")
    axes = figure.subplots()
    for row, (result, ratio) in enumerate(shown):
        rival = next(name for name in result.seconds if name != OURS and result.ratio_to(name) == ratio)
        axes.barh(row, ratio - 1, left=1, color="tab:blue" if ratio >= 1 else "tab:red")
        label = f"{ratio:.2f}x {rival}"
        axes.annotate(label, (max(ratio, 1), row), (4, 0), textcoords="offset points", va="center", size=8)
    ratios = [1, *(ratio for _, ratio in shown)]
    left, right = min(ratios) / 1.1, max(ratios) * 1.1
    axes.set_xscale("log", base=2)
    axes.set(xlim=(left, right * (right / left) ** 0.25), ylim=(len(shown) - 0.4, -0.6))
    axes.set_xlabel("times as fast as the fastest rival")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(shown)), [result.case for result, _ in shown], size=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(_heading(machine), size=9)
    figure.savefig(path, dpi=130)
