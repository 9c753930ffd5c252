"""Rows as a bar chart: a band of panels for each unit, and in it a panel for each pass."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from foveal._cli.bench.cases.case import Row
from foveal._cli.bench.cases.neighbours import NEIGHBOUR
from foveal._cli.bench.measuring.contenders import OURS
from foveal._cli.bench.report import caption, format_figure

# Colour and legend of each contender, in drawing order.
STYLES = {
    OURS: ("#d9480f", "foveal"),
    NEIGHBOUR: ("#f0a982", "its neighbour"),
    "cudnn": ("#35618f", "cuDNN"),
    "fa3": ("#2b8a6e", "FlashAttention-3"),
    "fa4": ("#74b816", "FlashAttention-4"),
    "cuequivariance": ("#1f5f4a", "cuEquivariance"),
    "flash": ("#8fb3d6", "PyTorch flash"),
    "efficient": ("#c4c9cf", "PyTorch efficient"),
    "flex": ("#9b84c4", "FlexAttention"),
    "sdpa": ("#6c757d", "PyTorch SDPA"),
    "plain": ("#b5a583", "plain PyTorch"),
    "compiled": ("#5c9ead", "torch.compile"),
}
PASS_TITLES = {"fwd": "Forward", "bwd": "Backward", "fwd+bwd": "Forward and backward"}
INCHES_PER_BAR = 0.125


def write_plot(path: Path, rows: Sequence[Row], machine: dict[str, str]) -> None:
    bands: dict[str, list[Row]] = {}
    for row in rows:
        bands.setdefault(row.unit, []).append(row)
    heights = [INCHES_PER_BAR * len(_cases(band)) * (len(_contenders(band)) + 0.8) for band in bands.values()]
    phases = max(len(_phases(band)) for band in bands.values())
    figure = Figure(figsize=(11, sum(heights) + 0.75 * len(bands) + 0.7), layout="constrained")
    grid = figure.subplots(len(bands), phases, squeeze=False, sharey="row", height_ratios=heights)
    for panels, band in zip(grid, bands.values(), strict=True):
        for axes, phase in zip(panels, _phases(band), strict=False):
            _draw_panel(axes, band, phase)
        for unused in panels[len(_phases(band)) :]:
            unused.set_visible(False)
    legend = [Patch(color=STYLES[name][0], label=STYLES[name][1]) for name in _contenders(rows)]
    figure.legend(handles=legend, loc="outside upper center", ncols=len(legend), frameon=False)
    figure.supxlabel(caption(machine), fontsize=8, color="0.4")
    figure.savefig(path, dpi=130)


def _cases(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(row.case for row in rows))


def _phases(rows: Sequence[Row]) -> list[str]:
    return [phase for phase in PASS_TITLES if any(row.phase == phase for row in rows)]


def _contenders(rows: Sequence[Row]) -> list[str]:
    return [name for name in STYLES if any(name in row.values for row in rows)]


def _draw_panel(axes: Axes, band: Sequence[Row], phase: str) -> None:
    cases, contenders = _cases(band), _contenders(band)
    thickness = 1 / (len(contenders) + 0.8)
    for row in (row for row in band if row.phase == phase):
        present = _contenders([row])
        top = cases.index(row.case) - thickness * (len(present) - 1) / 2
        values = [row.values[name] for name in present]
        centres = [top + thickness * place for place in range(len(present))]
        bars = axes.barh(centres, values, 0.9 * thickness, color=[STYLES[name][0] for name in present])
        axes.bar_label(bars, list(map(format_figure, values)), padding=2, fontsize=7, color="0.25")
    better = "higher" if band[0].higher_is_better else "lower"
    axes.set_title(f"{PASS_TITLES[phase]}, {band[0].unit} ({better} is better)", loc="left", fontsize=10)
    axes.set_yticks(range(len(cases)), cases)
    axes.set_ylim(len(cases) - 0.5, -0.5)
    axes.set_xlim(0, 1.08 * max(1.0, *(value for row in band for value in row.values.values())))
    axes.tick_params(length=0, labelsize=8.5)
    axes.grid(axis="x", color="0.92")
    axes.set_axisbelow(True)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
