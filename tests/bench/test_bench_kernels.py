"""The kernels of the benchmark's cache cases compile well. No GPU is needed."""

import pytest

from foveal._cli.bench.cases.catalogue import CASES, select
from support.compiler_logs import fail_for, serialised, spilled_bytes


@pytest.mark.slow
@pytest.mark.parametrize("name", select(["decode/*", "prefill/*"]))
def test_benchmarked_cache_kernels_neither_spill_nor_serialise(name):
    kernels = CASES[name].workload.compile_kernels("fwd")
    assert kernels
    fail_for([kernel for kernel in kernels if serialised(kernel.log) or spilled_bytes(kernel.log)])
