"""A wgmma takes its descriptors from uniform registers. No GPU is needed.

If ptxas cannot tell that a warp stays together, it makes them in every lane, and moves each across.
"""

import pytest
import torch

from foveal._attention import _explicit
from support.backends import BF16
from support.machine_code import disassemble, parse


def moves_and_products(kernel, folder):
    instructions, _ = parse(disassemble(kernel.source, folder))
    names = [instruction.name for instruction in instructions]
    products = [number for number, name in enumerate(names) if name.endswith("GMMA")]
    return names[products[0] : products[-1]].count("R2UR"), len(products)


@pytest.mark.slow
@pytest.mark.parametrize(("head_size", "value_size"), [(128, 128), (256, 256), (320, 320), (576, 512)])
@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
def test_descriptors_are_made_once_for_a_warp(head_size, value_size, backward, tmp_path):
    q, k = (torch.empty(4, 4096, heads, head_size, dtype=BF16) for heads in (16, 4))
    kernels = _explicit.compile_kernels(q, k, k[..., :value_size], backward=backward, causal=True)
    counts = [moves_and_products(kernel, tmp_path) for kernel in kernels if "families/sm90" in kernel.source]
    assert counts
    assert all(moves < products for moves, products in counts), counts
