"""Prints the tables and draws the charts of docs/performance.md.

python -m benchmarks.report results.json [more.json ...] [--charts output_directory]
"""

import argparse
import json
from pathlib import Path
from statistics import geometric_mean

import threadpoolctl

from fastml._core.arithmetic import ceil_div
from fastml._kernels.core import simd

N_PLOT_COLUMNS = 4
MIN_PLOTTED_RECALL = 0.85


def compute_speedup(result):
    """Return the time of the fastest baseline in `result` divided by fastml's."""
    return min(result["baselines"].values()) / result["seconds"]


def compute_mean_speedups(results):
    """Return the geometric mean speedup of each group of `results` that ran one job on several datasets."""
    groups = dict.fromkeys(result["group"] for result in results if "group" in result)
    return {
        group: geometric_mean(compute_speedup(result) for result in results if result.get("group") == group)
        for group in groups
    }


def format_duration(seconds):
    """Return `seconds` with three significant digits, in s or ms."""
    unit, unit_seconds = ("s", 1) if seconds >= 0.1 else ("ms", 1e-3)
    rounded = float(f"{seconds / unit_seconds:.3g}")
    return f"{rounded:,g} {unit}"


def format_row(result):
    """Return the Markdown table row of `result`. A "~" marks a time that is extrapolated from part of the job."""
    notes = {name: f" ({note})" for name, note in result["notes"].items()}
    baselines = sorted(result["baselines"].items(), key=lambda item: item[1])
    speedup = compute_speedup(result)
    cells = [
        result["job"],
        format_duration(result["seconds"]) + notes.get("fastml", ""),
        ", ".join(f"{name} {format_duration(seconds)}{notes.get(name, '')}" for name, seconds in baselines),
        ", ".join(
            f"{name} {'~' if fraction < 1 else ''}{format_duration(seconds)}"
            for name, (seconds, fraction) in result["unranked"].items()
        ),
        f"**{speedup:.{2 if speedup < 1 else 1}f}x**",
        f"{result['target']}x" if result["target"] else "",
    ]
    return f"| {' | '.join(cells)} |"


def format_table(results):
    """Return `results` as a Markdown table, followed by the mean speedup of each group."""
    lines = ["| Job | fastml | Baselines, fastest first | Unranked | Speedup | Target |", "| --- |" + " --- |" * 5]
    lines += map(format_row, results)
    for group, speedup in compute_mean_speedups(results).items():
        lines.append(f"| {group}, geometric mean | | | | **{speedup:.1f}x** | |")
    return "\n".join(lines)


def describe_environment():
    """Return the instruction set and thread count of each library, which show whether the comparison was fair."""
    pools = (
        f"{Path(pool['filepath']).parent.name}: {pool['internal_api']} {pool.get('architecture', '')}"
        f" on {pool['num_threads']} threads"
        for pool in threadpoolctl.threadpool_info()
    )
    return "\n".join([f"fastml instruction set: {simd.get_instruction_set()}", *sorted(pools)])


def plot_speedups(results, output_path):
    """Save a bar chart of the speedups in `results`, with one bar for each group, to `output_path`."""
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fastml", "font.size": 9})
    speedup_by_job = {result["job"]: compute_speedup(result) for result in results if "group" not in result}
    for group, speedup in compute_mean_speedups(results).items():
        speedup_by_job[f"{group}, mean of six text datasets"] = speedup
    jobs = list(speedup_by_job)
    speedups = list(speedup_by_job.values())
    figure, axes = plt.subplots(figsize=(9, 0.8 + 0.24 * len(jobs)), layout="constrained")
    bars = axes.barh(jobs, [speedup - 1 for speedup in speedups], left=1, color="#3b7dbf")
    axes.bar_label(bars, [f"{speedup:.1f}x" for speedup in speedups], padding=3)
    axes.set(xscale="log", xlim=(min(1, *speedups), 1.6 * max(speedups)), ylim=(len(jobs) - 0.4, -0.6))
    ticks = [tick for tick in (1, 2, 5, 10, 20, 50, 100) if tick < axes.get_xlim()[1]]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_xlabel("Speedup over the fastest baseline")
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(output_path, metadata={"Date": None})


def plot_recall_curves(results, output_path):
    """Save plots of throughput against recall, for the baselines' best settings and fastml's tuned ones."""
    import matplotlib.pyplot as plt

    results_by_dataset = {}
    for result in results:
        results_by_dataset.setdefault(result["curves"]["data"], []).append(result)
    n_plot_rows = ceil_div(len(results_by_dataset), N_PLOT_COLUMNS)
    figure = plt.figure(figsize=(12, 3 * n_plot_rows), layout="constrained")
    for plot_index, (dataset, runs) in enumerate(results_by_dataset.items(), 1):
        axes = figure.add_subplot(n_plot_rows, N_PLOT_COLUMNS, plot_index)
        n_queries = runs[0]["curves"]["queries"]
        curves = {
            "fastml": [(run["curves"]["recall"], run["seconds"]) for run in runs],
            **runs[0]["curves"]["baselines"],
        }
        for library, curve in curves.items():
            points = [(recall, n_queries / seconds) for recall, seconds in curve if recall > MIN_PLOTTED_RECALL]
            axes.plot(*zip(*points, strict=True), ".-", label=library)
        axes.set(title=dataset, yscale="log", xlim=(0.87, 1), xlabel="recall@10", ylabel="queries per second")
    figure.legend(*axes.get_legend_handles_labels(), loc="lower right", borderaxespad=5)
    figure.savefig(output_path, dpi=80)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("files", nargs="+", type=Path, help="JSON files written by pytest-benchmark")
    parser.add_argument("--charts", type=Path, help="the output directory of the charts")
    arguments = parser.parse_args()
    results = [run["extra_info"] for path in arguments.files for run in json.loads(path.read_text())["benchmarks"]]
    print(format_table(results))
    if arguments.charts:
        plot_speedups([result for result in results if result.get("charted", True)], arguments.charts / "speed.svg")
        results_with_curves = [result for result in results if "curves" in result]
        if results_with_curves:
            plot_recall_curves(results_with_curves, arguments.charts / "recall.png")


if __name__ == "__main__":
    main()
