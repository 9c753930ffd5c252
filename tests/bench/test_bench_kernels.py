"""The kernels that the benchmark compiles ahead of its cases. No GPU is needed."""

from dataclasses import replace

import pytest

from foveal._cli._warm import Needs
from foveal._cli.bench.cases.catalogue import CASES, select
from foveal._cli.bench.cases.fp8 import Quantising
from foveal._cli.bench.workloads.workload import dense
from support.compiler_logs import fail_for, serialised, spilled_bytes


@pytest.mark.slow
@pytest.mark.parametrize("name", select(["decode/*", "prefill/*"]))
def test_benchmarked_cache_kernels_neither_spill_nor_serialise(name):
    kernels = CASES[name].workload.compile_kernels("fwd")
    assert kernels
    fail_for([kernel for kernel in kernels if serialised(kernel.log) or spilled_bytes(kernel.log)])


@pytest.mark.slow
def test_a_quantising_case_precompiles_every_kernel_that_it_launches():
    case = Quantising(replace(dense(1, 300, 2, 2, 64, causal=True), device="cpu"), attends=True)
    needs = Needs([90])
    with needs.listening():
        list(case.measure("name", ["fwd"], []))
    assert {(kernel.entry, kernel.source) for kernel in case.compile_kernels("fwd")} == needs.sources[90]
