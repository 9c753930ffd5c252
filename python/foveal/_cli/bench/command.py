"""Runs the chosen cases, printing each row as it comes, and writes the reports."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from foveal._cli._gpu_support import why_no_gpu
from foveal._cli.bench.backend import GpuBackend, mismatch, using
from foveal._cli.bench.cases.case import PHASES, Case, Row
from foveal._cli.bench.cases.catalogue import CASES, select
from foveal._cli.bench.cases.neighbours import NEIGHBOUR, Neighbours
from foveal._cli.bench.measuring.contenders import DEFAULT_PEERS, FORMULA_PEERS, OURS, PEERS, PEERS_ON
from foveal._cli.bench.plot import write_plot
from foveal._cli.bench.precompile import precompile
from foveal._cli.bench.report import Table, caption, describe_machine, write_json, write_markdown


def list_cases(patterns: Sequence[str], among: Mapping[str, Case] = CASES) -> None:
    print(*select(patterns or ["*"], among), sep="\n")


def choose_cases(
    patterns: Sequence[str], backend: GpuBackend | None = None, among: Mapping[str, Case] = CASES
) -> dict[str, Case]:
    """With no pattern: every GPU case that suits the back end, or the CPU cases if there is no GPU to use."""
    with using(backend):
        obstacle = why_no_gpu()
    if obstacle and backend:
        raise ValueError(f"--backend was {backend}, but {obstacle}")
    if not patterns:
        if obstacle:
            print(f"Running the CPU cases: {obstacle}.")
        device = "cpu" if obstacle else "cuda"
        return {
            name: case
            for name, case in among.items()
            if case.workload.device == device and not mismatch(name, case, backend)
        }
    cases = select(patterns, among)
    for name, case in cases.items():
        if obstacle and case.workload.device == "cuda":
            raise ValueError(f"{name} needs a GPU, but {obstacle}; the cases 'cpu/*' run without one")
        if reason := mismatch(name, case, backend):
            raise ValueError(reason)
    return cases


def choose_peers(listed: str | None) -> list[str]:
    if listed is None:
        return list(DEFAULT_PEERS)
    peers = [] if listed == "none" else list(dict.fromkeys(listed.split(",")))
    if not set(peers) <= set(PEERS):
        raise ValueError(f"--peers was {listed!r}; give 'none' or some of {','.join(PEERS)}")
    return peers


def measure(
    cases: Mapping[str, Case], phase: str | None, peers: Sequence[str], backend: GpuBackend | None
) -> Iterator[Row]:
    phases = [phase] if phase else PHASES
    precompile((case.workload for case in cases.values() if case.workload.device == "cuda"), phases, backend)
    with using(backend):
        for name, case in cases.items():
            for row in case.measure(name, phases, peers):
                yield row
                if row.error:
                    print(f"error: {name} {row.phase}: {row.error}", file=sys.stderr)


def run(
    cases: Mapping[str, Case],
    phase: str | None,
    peers: Sequence[str],
    folder: Path,
    backend: GpuBackend | None,
) -> bool:
    """Returns whether foveal ran every case correctly. An interrupted run still writes the rows it has."""
    devices = {case.workload.device for case in cases.values()}
    machine = describe_machine(devices, backend)
    columns = [name for name in peers if "cuda" in devices or name in (*PEERS_ON["cpu"], *FORMULA_PEERS)]
    columns += [NEIGHBOUR] * any(isinstance(case, Neighbours) for case in cases.values())
    table = Table(list(cases), [OURS, *columns])
    print(caption(machine), table.header(), sep="\n", flush=True)
    rows: list[Row] = []
    try:
        for row in measure(cases, phase, peers, backend):
            rows.append(row)
            print(table.line(row), flush=True)
    finally:
        write_json(folder / "bench.json", rows, machine)
        write_markdown(folder / "bench.md", table, rows, machine)
        if measured := [row for row in rows if row.values]:
            write_plot(folder / "bench.png", measured, machine)
        print(f"Reports are in {folder}; bench.json gives the reason for each n/a.")
    return not any(row.error for row in rows)
