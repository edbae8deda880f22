"""Results in plain words, as a table of every figure, as JSON and as a chart."""

import dataclasses
import json
import statistics
from pathlib import Path
from typing import Any

from fastconv.bench.libraries import LIBRARIES, PEERS
from fastconv.bench.measure import ALGORITHMS, FULL_PRECISION, ONE_THREAD, OURS, Hardware, Result
from fastconv.bench.suites import OVERVIEW

LEGEND = """\
Times are in ms. The ratio is the fastest rival's time over fastconv's. The limit is the FMA peak or the memory
bandwidth, whichever binds direct sums; fewer multiplications, or data that stays in cache, can pass 100%."""
INSTRUCTION_SETS = {"avx512": "AVX-512", "avx2": "AVX2", "baseline": "baseline"}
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


def aligned(rows: list[list[str]], sides: str = "") -> list[str]:
    """Columns to the `sides`, each < or >. By default, all but the last are to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(sides or ">" * (len(widths) - 1) + "<", widths, strict=True)]
    return ["  ".join(map(format, row, formats)).rstrip() for row in rows]


def _title(name: str) -> str:
    """A case or a library in plain words, where there are some."""
    return LIBRARIES[name].title if name in LIBRARIES else OVERVIEW.get(name, name)


def _setting(machine: Hardware) -> str:
    threads, instructions = machine.config["threads"], INSTRUCTION_SETS[str(machine.config["instruction set"])]
    ours = f"{OURS} {machine.versions.get(OURS, '')}".strip()
    return f"{ours} on {threads} thread{'s' * (threads != 1)}, with {instructions} instructions"


def _verdict(results: list[Result]) -> list[str]:
    """Whose values were checked, and what would bring more rivals."""
    checked, failed = sum(result.is_checked for result in results), sum(bool(result.faults) for result in results)
    rows = "every row" if checked == len(results) else f"{checked} of {len(results)} rows"
    lines = [f"Values checked: in {rows}, fastconv and all its rivals gave the same result, up to rounding."] * bool(
        checked
    )
    if failed:
        lines.append(f"FAILED: in {failed} of {len(results)} rows, there was an error or the values differ.")
    if alone := len(results) - checked - failed:
        lines.append(f"Not checked: no rival ran in {alone} of {len(results)} rows.")
    if packages := dict.fromkeys(package for result in results for package in result.missing_rivals):
        lines.append(f"For more rivals: pip install {' '.join(packages)}")
    return lines


def _speed(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 10 else 0}f}x as fast"


def _plain_row(result: Result) -> list[str]:
    ours, theirs = (
        f"{milliseconds(result.seconds[name])} ms" if name in result.seconds else "" for name in (OURS, result.rival)
    )
    if result.rival and result.ratio:
        return [_title(result.case), ours, _title(result.rival), theirs, _speed(result.ratio)]
    wanted = f"install {result.missing_rivals[0]}" if result.missing_rivals else "none ran"
    return [_title(result.case), ours, *(["", "", "FAILED"] if result.faults else [wanted, "", ""])]


def overview(machine: Hardware, results: list[Result]) -> str:
    """The report for someone who has not read the manual."""
    rivals = ", ".join(f"{_title(name)} {version}" for name, version in machine.versions.items() if name != OURS)
    lines = [_setting(machine), f"Rivals: {rivals or 'none'}", ""]
    rows = [["Job", "fastconv", "Fastest rival", "Its time", "fastconv is"], *map(_plain_row, results)]
    lines += [*aligned(rows, "<><>>"), ""]
    lines += [f"{_title(result.case)}: {message}" for result in results for message in result.faults + result.notes]
    if ratios := [result.ratio for result in results if result.ratio]:
        mean = statistics.geometric_mean(ratios)
        lines.append(f"On average (geometric mean), fastconv is {_speed(mean)} as the fastest rival.")
    if any(result.rival == "numpy" for result in results):
        lines.append("NumPy is a weak rival here, because it has no convolution layer of its own.")
    more = "--details shows each job's shapes and every rival's time. --help lists more benchmarks."
    return "\n".join([*lines, *_verdict(results), more])


def text(machine: Hardware, results: list[Result]) -> str:
    """The report with every figure."""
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
    return "\n".join(lines + _verdict(results))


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
        axes.barh(row, ratio - 1, left=1, color="tab:blue" if ratio >= 1 else "tab:red")
        label = f"{_speed(ratio)} as {_title(result.rival or '')}"
        axes.annotate(label, (max(ratio, 1), row), (4, 0), textcoords="offset points", va="center", size=9)
    ratios = [1, *(ratio for _, ratio in shown)]
    left, right = min(ratios) / 1.1, max(ratios) * 1.1
    axes.set_xscale("log", base=2)
    axes.set(xlim=(left, right * (right / left) ** 0.3), ylim=(len(shown) - 0.4, -0.6))
    axes.set_xlabel("fastconv's speed over that of the fastest rival")
    axes.xaxis.set_major_formatter("{x:g}x")
    names = [result.case for result, _ in shown]
    axes.set_yticks(range(len(shown)), list(map(_title, names)) if OVERVIEW.keys() >= set(names) else names, size=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(_setting(machine), size=10)
    figure.savefig(path, dpi=130)
