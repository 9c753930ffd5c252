"""ptxas 13.0 may overwrite a wgmma's factor that stays in registers for a whole loop. No GPU is needed."""

import pytest
import torch

from foveal._attention import _explicit
from support.backends import BF16
from support.caches import FP8
from support.machine_code import disassemble, makers_of_factors

ROWS = (1, 9, 300, 4, 32)
EVOFORMER = {"bias": torch.empty(1, 1, 4, 300, 300, dtype=BF16), "two_batch_axes": True, "backend": "sm90"}
# The shape and dtype of q, k and v, whether it is the backward, and the options.
CALLS = {
    "forward": ((4, 4096, 16, 128), BF16, False, {}),
    **{f"fp8-d{size}": ((4, 4096, 16, size), FP8, False, {}) for size in (64, 128)},
    **{f"backward-d{size}": ((4, 4096, 16, size), BF16, True, {}) for size in (80, 96, 112, 128, 512)},
    "evoformer": (ROWS, BF16, False, EVOFORMER),
}

LOOP = """
        /*0000*/  LDSM.16.M88.4 R16, [R4] ;
.L_x_1:
        /*0010*/  HGMMA.64x64x16.F32.BF16 R24, R16, gdesc[UR4], RZ, !UPT, gsb0 ;
        /*0020*/  F2FP.BF16.F32.PACK_AB R{}, R25, R24 ;
        /*0030*/  @P0 BRA `(.L_x_1) ;
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_a_loaded_factor_is_never_overwritten(name, tmp_path):
    shape, dtype, backward, options = CALLS[name]
    q, k, v = (torch.empty(shape, dtype=dtype) for _ in range(3))
    kernels = _explicit.compile_kernels(q, k, v, backward=backward, **options)
    loaded = {
        makers
        for kernel in kernels
        if "families/sm90" in kernel.source
        for makers in makers_of_factors(disassemble(kernel.source, tmp_path))
        if makers & {"LDSM", "LDG"}
    }
    assert loaded
    assert all(len(makers) == 1 for makers in loaded), loaded


@pytest.mark.parametrize(("register", "makers"), [(20, [{"LDSM"}]), (19, [{"LDSM"}, {"LDSM", "F2FP"}])])
def test_an_overwritten_factor_is_noticed(register, makers):
    assert makers_of_factors(LOOP.format(register)) == set(map(frozenset, makers))
