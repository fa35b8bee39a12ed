"""Run the benchmarks, print their table, and draw its chart. Every figure is a ratio within one run."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import accuracy
import big_folders
import calibrated_encoders
import calibrated_pictures
import calibration_cost
import demo_model
import formats
import from_gguf
import gpu_steps
import harness
import lora_effect
import merging
import offloading
import on_gpu
import planning
import ranks
import reading
import saving_loras
import size_choice

GROUPS = {
    "lora_effect": lora_effect.rows,
    "merging": merging.rows,
    "formats": formats.rows,
    "from_gguf": from_gguf.rows,
    "accuracy": accuracy.rows,
    "calibrated_encoders": calibrated_encoders.rows,
    "calibrated_pictures": calibrated_pictures.rows,
    "size_choice": size_choice.rows,
    "demo_model": demo_model.rows,
    "calibration_cost": calibration_cost.rows,
    "saving_loras": saving_loras.rows,
    "reading": reading.rows,
    "offloading": offloading.rows,
    "planning": planning.rows,
    "big_folders": big_folders.rows,
    "ranks": ranks.rows,
    "on_gpu": on_gpu.rows,
    "gpu_steps": gpu_steps.rows,
    "large": offloading.large_rows,
}


def draw(rows: list[harness.Row], path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        print("There is no chart: matplotlib is not installed.")
        return
    figure = Figure((10, 1.2 + 0.42 * len(rows)), layout="constrained")
    axes, ratios = figure.subplots(), [row.ours / row.peer for row in rows]
    colours = [{True: "#2a7f62", False: "#c8553d", None: "#8d99ae"}[row.met] for row in rows]
    labels = [f"{row.what.replace('`', '')}\nagainst {row.against}" for row in rows]
    bars = axes.barh(range(len(rows)), [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), labels, fontsize=8)
    axes.set(xscale="log", xlim=(min(*ratios, 1) / 2, max(*ratios, 1) * 2), ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlabel(
        "time or memory as a ratio to the peer; lower is better\ngreen: target met; red: missed; grey: no target"
    )
    axes.axvline(1, color="black", linewidth=0.8)
    figure.savefig(path, dpi=90)
    print(f"The chart is in {path}.")


def measure(groups: list[str], folder: Path) -> Iterator[harness.Row]:
    for group in groups:
        for row in GROUPS[group](folder):
            print(" | ".join(row.cells()), file=sys.stderr, flush=True)
            yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "groups", nargs="*", help=f"any of {', '.join(GROUPS)}; by default all but large (45 GB of disk)"
    )
    parser.add_argument("--data", type=Path, help="keep the model files here between runs (about 10 GB)")
    parser.add_argument("--chart", type=Path, default=Path("performance.png"))
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory(prefix="weightlift-bench-") as scratch:
        folder = (arguments.data or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        rows = list(measure(arguments.groups or [group for group in GROUPS if group != "large"], folder))
    if rows:
        print("\n| What | Measured | Peer | Ratio | Target |\n|---|---|---|---|---|")
        print(*(f"| {' | '.join(row.cells())} |" for row in rows), sep="\n")
        draw(rows, arguments.chart)


if __name__ == "__main__":
    main()
