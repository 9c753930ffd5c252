"""Rows as a table for the terminal, as Markdown and as JSON."""

import json
import platform
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

import foveal
from foveal import _native
from foveal._cli.bench.cases.case import Row
from foveal._cli.bench.measuring.contenders import OURS


def describe_machine(devices: set[str], backend: str | None) -> dict[str, str]:
    machine = {}
    if "cuda" in devices:
        machine["GPU"] = torch.cuda.get_device_name()
        machine["CUDA"] = str(torch.version.cuda)
        machine["cuDNN"] = str(torch.backends.cudnn.version())
    if "cpu" in devices:
        threads = torch.get_num_threads()
        machine["CPU"] = f"{platform.machine()} {_native.cpu_instruction_set()}, {threads} threads"
    machine |= {"PyTorch": torch.__version__, "foveal": foveal.__version__}
    return machine | ({"back end": backend} if backend else {})


def caption(machine: dict[str, str]) -> str:
    return "; ".join(f"{part} {what}" for part, what in machine.items())


def format_figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}"


@dataclass(frozen=True)
class Table:
    """A Markdown table whose columns line up, so that it can be printed a row at a time."""

    cases: Sequence[str]
    contenders: Sequence[str]

    def header(self) -> str:
        titles = self._line("case", "pass", "unit", self.contenders, f"{OURS} / peer")
        rules = ["-" * len(title) for title in titles.split("|")[1:-1]]
        rules[3:-1] = [rule[1:] + ":" for rule in rules[3:-1]]
        return f"{titles}\n|{'|'.join(rules)}|"

    def line(self, row: Row) -> str:
        cells = {name: "ERROR" if name == OURS else "n/a" for name in row.failures}
        cells |= {name: format_figure(value) for name, value in row.values.items()}
        ratio = row.ratio()
        figures = [cells.get(name, "") for name in self.contenders]
        return self._line(row.case, row.phase, row.unit, figures, "{:.3f} {}".format(*ratio) if ratio else "")

    def _line(self, case: str, phase: str, unit: str, figures: Sequence[str], ratio: str) -> str:
        aligned = (cell.rjust(max(len(name), 5)) for name, cell in zip(self.contenders, figures, strict=True))
        cells = (
            case.ljust(max(map(len, self.cases))),
            phase.ljust(7),
            unit.ljust(7),
            *aligned,
            ratio.ljust(15),
        )
        return f"| {' | '.join(cells)} |"


def write_markdown(path: Path, table: Table, rows: Sequence[Row], machine: dict[str, str]) -> None:
    path.write_text("\n".join([caption(machine), "", table.header(), *map(table.line, rows), ""]))


def write_json(path: Path, rows: Sequence[Row], machine: dict[str, str]) -> None:
    path.write_text(json.dumps({"machine": machine, "rows": list(map(asdict, rows))}, indent=1) + "\n")
