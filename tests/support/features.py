"""Seeded masks, biases, score terms and dropout, and the combinations of them that run on a GPU.

Each distinct `Features` makes the GPU compile anew, so GPU tests keep to KERNELS. Mask contents, sinks, and
broadcasting over batch and heads are free.
"""

import random
from dataclasses import dataclass

import pytest
import torch

from foveal.masks import ColumnMask
from support import functions, reference
from support.backends import BF16, CPU, FP32, GPU, GPU_TILINGS, on

RNG_STATE = (0x1234_5678_9ABC_DEF0, 41)


@dataclass(frozen=True)
class Bias:
    """`axes` is the end of a pattern (see `grid_shape`): QK, 1K, Q1 or 11."""

    axes: str = "QK"
    fp32: bool = False
    frozen: bool = False

    def __str__(self):
        return f"bias{self.axes}" + "fp32" * self.fp32 + "frozen" * self.frozen


@dataclass(frozen=True)
class Features:
    columns: bool = False
    dense: bool = False
    softcap: bool = False
    alibi: str | None = None
    dropout: bool = False
    biases: tuple[Bias, ...] = ()
    score_mod: bool = False
    mask_mod: bool = False
    blocks: bool = False

    def __str__(self):
        switches = [name for name, value in vars(self).items() if value is True]
        return "-".join([*switches, *filter(None, [self.alibi]), *map(str, self.biases)])


def biased(*biases):
    return Features(biases=biases)


COLUMNS, DENSE = Features(columns=True), Features(dense=True)
SOFTCAP, DROPOUT = Features(softcap=True), Features(dropout=True)
LINEAR_ALIBI, SQRT_ALIBI = Features(alibi="linear"), Features(alibi="sqrt")
FULL_BIAS, FP32_BIAS, FROZEN_BIAS = biased(Bias()), biased(Bias(fp32=True)), biased(Bias(frozen=True))
KEY_BIAS, FP32_KEY_BIAS = biased(Bias("1K")), biased(Bias("1K", fp32=True))
EVOFORMER = biased(Bias("1K", fp32=True, frozen=True), Bias())
EVERYTHING = Features(True, True, True, "linear", True, (Bias(), Bias("1K", fp32=True)))
EVERYTHING_ELSE = Features(True, True, True, "sqrt", True, (Bias("Q1"), Bias(fp32=True)))

SCORE_MOD, MASK_MOD, BLOCKS = Features(score_mod=True), Features(mask_mod=True), Features(blocks=True)
ALL_FUNCTIONS = Features(True, True, True, None, True, (Bias(),), True, True, True)

D64, D128, D256, D64_DETERMINISTIC, D128_DETERMINISTIC, D256_DETERMINISTIC = GPU_TILINGS

# The slowest to compile come first.
KERNELS = {
    EVERYTHING: (D256, D128, D64, D128_DETERMINISTIC),
    EVERYTHING_ELSE: (D256_DETERMINISTIC, GPU.but(dtype=BF16, head_size=192, value_size=128)),
    ALL_FUNCTIONS: (D128,),
    SCORE_MOD: (D64, D128, D256, D128_DETERMINISTIC),
    MASK_MOD: (D64, D128, D256, D128_DETERMINISTIC),
    BLOCKS: (D64, D128, D256, D128_DETERMINISTIC),
    COLUMNS: (D64, D128, D256, D128_DETERMINISTIC, D64_DETERMINISTIC),
    DENSE: (D64, D128, D128_DETERMINISTIC),
    DROPOUT: (D64, D128, D256, D128_DETERMINISTIC),
    FULL_BIAS: (D64, D128, D256, D128_DETERMINISTIC),
    FP32_BIAS: (D64, D128),
    FROZEN_BIAS: (D128,),
    KEY_BIAS: (D128, D128_DETERMINISTIC),
    FP32_KEY_BIAS: (D64,),
    biased(Bias("Q1")): (D128, D128_DETERMINISTIC),
    biased(Bias("11", fp32=True)): (D64, D128_DETERMINISTIC),
    EVOFORMER: (D128,),
    biased(Bias(), Bias()): (D64_DETERMINISTIC,),
    biased(Bias(), Bias(fp32=True, frozen=True)): (D64,),
    LINEAR_ALIBI: (D64, D128),
    SQRT_ALIBI: (D128_DETERMINISTIC,),
    SOFTCAP: (D64, D128),
}


def on_kernels(*features, cpu=(CPU,), where=lambda backend: True):
    """Runs a test on the CPU and on the GPU variants that have kernels for all of these."""
    gpus = [backend for backend in KERNELS[features[0]] if all(backend in KERNELS[x] for x in features)]
    return on(*cpu, *filter(where, gpus))


def on_pairs(features, cpu=(CPU,), where=lambda backend: True):
    """The same for a test that takes `backend` and `features`, and runs with each of these in turn."""
    parameters = [
        pytest.param(backend, each, id=f"{backend}-{each}", marks=[pytest.mark.gpu] * backend.is_gpu)
        for each in features
        for backend in (*cpu, *filter(where, KERNELS[each]))
    ]
    return pytest.mark.parametrize(("backend", "features"), parameters, indirect=["backend"])


def grid_shape(case, pattern="BHQK"):
    """The shape of a pattern such as "1HQK" or "K". Packed or paged sides get a few rows to spare."""
    queries, keys = reference.layouts(case.q, case.k, case.options)
    sizes = {"1": 1, "B": len(queries.lengths), "H": case.q.shape[-2]}
    for letter, rows in (("Q", queries), ("K", keys)):
        sizes[letter] = rows.longest + 3 if rows.packed or rows.paged else rows.shape[1]
    return tuple(sizes[letter] for letter in pattern)


def _generator(seed):
    return torch.Generator().manual_seed(1000 + seed)


def normal(case, pattern, dtype=None, seed=0):
    values = torch.randn(grid_shape(case, pattern), generator=_generator(seed))
    return values.to(dtype or case.q.dtype).to(case.q.device)


def slopes(case, pattern="H", seed=0):
    exponents = torch.rand(grid_shape(case, pattern), generator=_generator(seed))
    return (2 ** (-1 - 7 * exponents)).to(case.q.device)


def dense_mask(case, pattern="BHQK", seed=0, block=None):
    """Two thirds visible. With `block`, squares of that size are by turns hidden, visible or mixed."""
    shape, generator = grid_shape(case, pattern), _generator(seed)
    share = 2 / 3
    if block:
        rows, columns = (torch.arange(size) // block for size in shape[-2:])
        kinds = torch.randint(
            3, (*shape[:-2], len(rows) // block + 1, len(columns) // block + 1), generator=generator
        )
        share = kinds[..., rows[:, None], columns] / 2
    return (torch.rand(shape, generator=generator) < share).to(case.q.device)


def column_mask(case, batches=1, heads=1, *, run=1, seed=0, **options):
    """Random intervals, which may be empty, reversed or overlapping. `run` keys in a row have the same."""
    rows, keys = grid_shape(case, "QK")
    bounds = torch.randint(-9, rows + 9, (batches, heads, keys // run + 1, 4), generator=_generator(seed))
    bounds[..., :2] = bounds[..., :2].sort().values
    return ColumnMask(bounds[:, :, torch.arange(keys) // run].int().to(case.q.device), **options)


def visible_between(first, end, **options):
    """The mask in which key j is seen by queries first[..., j] to end[..., j] - 1 alone."""
    first, end = torch.broadcast_tensors(first, end)
    bounds = torch.stack([torch.zeros_like(first), first, end, torch.full_like(end, 2**31 - 1)], -1)
    return ColumnMask(bounds.int().reshape(reference.four_axes(bounds.shape)), **options)


def with_dropout(case, probability=0.2, state=RNG_STATE):
    return case.but(dropout_p=probability, rng_state=torch.tensor(state).to(case.q.device))


def dropout_revealed(backend, **options):
    """V is the identity, so the output is the probabilities after dropout. The state is left to be drawn."""
    size = backend.head_size
    case = backend.case((2, 150), (2, size), heads=(4, 2), dropout_p=0.2, align="top_left", **options)
    identity = torch.eye(size, dtype=backend.dtype, device=backend.device)
    # Level scores keep every probability far from 0.
    return case.but(q=case.q / 2, v=identity[:, None].expand_as(case.v).contiguous())


def kept_by(results):
    return results["out"].transpose(1, 2) != 0


def with_biases(case, biases, leading, seed=0):
    """`leading` holds the start of each one's pattern, such as "1H"."""
    tensors = tuple(
        normal(case, start + bias.axes, FP32 if bias.fp32 else None, seed + index)
        for index, (bias, start) in enumerate(zip(biases, leading, strict=True))
    )
    frozen = tuple(f"dbias{index}" for index, bias in enumerate(biases) if bias.frozen)
    return case.but(bias=tensors if tensors[1:] else tensors[0], frozen=frozen)


def with_features(case, features, seed=0):
    """The seed also makes the choices that cost no compile."""
    choose = random.Random(seed).choice
    leading = ["BH", "1H", "B1", "11", "H", ""]
    batch, heads = grid_shape(case, "BH")
    if features.columns:
        mask = column_mask(
            case,
            choose([1, batch]),
            choose([1, case.k.shape[-2], heads]),
            run=choose([1, 64, 150]),
            seed=seed,
            causal=choose([False, False, True]),
            align=choose(["top_left", "bottom_right"]),
        )
        case = case.but(column_mask=mask)
    if features.dense:
        axes = choose(["QK", "QK", "QK", "1K", "Q1"])
        block = choose([None, 128]) if axes == "QK" else None
        case = case.but(mask=dense_mask(case, choose(leading) + axes, seed, block))
    if features.softcap:
        case = case.but(softcap=choose([1.5, 30.0]))
    if features.alibi:
        case = case.but(alibi_slopes=slopes(case, choose(["H", "BH"]), seed), alibi_distance=features.alibi)
    if features.dropout:
        case = with_dropout(case, choose([0.1, 0.25, 0.013]), (RNG_STATE[0] - seed, seed))
    if features.biases:
        case = with_biases(case, features.biases, [choose(leading) for _ in features.biases], seed)
    if choose([False, True]):
        case = with_sinks(case, seed)
    lengths, device = grid_shape(case, "QK"), case.q.device
    if features.score_mod:
        case = case.but(score_mod=functions.score_mod(heads, device, seed))
    if features.mask_mod:
        case = case.but(mask_mod=functions.mask_mod(batch, max(*lengths, 1), device, seed))
    if features.blocks:
        planes = choose([1, batch]), choose([1, case.k.shape[-2], heads])
        block_size = choose([(64, 64), (128, 128), (192, 64)])
        case = case.but(block_mask=functions.block_lists((*planes, *lengths), block_size, device, seed))
    return case


def with_sinks(case, seed=0):
    """Large enough to take a fair share of a row's weight."""
    return case.but(sinks=normal(case, "H", FP32, seed + 7) + 3)
