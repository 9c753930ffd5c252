"""Hopper chooses kernels by a call's sizes. GPU tests count on these choices, which need no GPU to see."""

import re

import pytest

import foveal
from foveal._cli._warm import Needs
from support.backends import BF16, CPU
from support.cases import run


def configurations(case):
    """The members of each kernel's configuration."""
    needs = Needs([90])
    with needs.listening(), foveal.use_backend("sm90"):
        run(case)
    return {entry: dict(re.findall(r"(k\w+) = (\w+);", text)) for entry, text in needs.sources[90]}


@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("causal", [False, True])
def test_a_small_case_and_its_lengthened_copy_get_different_backward_kernels(head_size, packed, causal):
    backend = CPU.but(dtype=BF16, head_size=head_size)
    case = backend.packed([9, 2], [3, 7]) if packed else backend.case((2, 9), (2, 3))
    case = case.but(causal=causal)
    assert configurations(case)["foveal_backward_dkdv"]["kGradQ"] == "false"
    assert configurations(case.lengthened())["foveal_backward_dkdv"]["kGradQ"] == "true"


@pytest.mark.parametrize(
    ("sizes", "options", "queries", "keys"),
    [
        ((128, 128), {}, 64, 128),
        ((192, 128), {}, 32, 128),
        ((192, 128), {"softcap": 30.0}, 64, 64),
        ((192, 192), {}, 64, 64),
        ((256, 256), {}, 64, 64),
    ],
)
def test_wide_heads_narrow_the_backwards_tile(sizes, options, queries, keys):
    case = CPU.but(dtype=BF16, head_size=sizes[0], value_size=sizes[1]).case((1, 9), (1, 9), **options)
    chosen = configurations(case)["foveal_backward_dkdv"]
    assert (int(chosen["kTileQueries"]), int(chosen["kTileKeys"])) == (queries, keys)
