"""Strategies that draw calls of attention: features, shapes, layouts and strides."""

import zlib

import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers

from support.backends import BF16, FP16, FP32, boundaries
from support.caches import paged, quantised
from support.cases import check
from support.features import Bias, Features, with_features
from support.strides import GRID_STRIDES, STRIDES

# Hypothesis also draws the numbers that it finds in the source of imported modules. A seed's calls would then
# depend on which tests ran before, and change with any edit.
providers.is_local_module_file = lambda _path: False

# On a GPU, these would each cost a compile.
CPU_ONLY_CHOICES = st.fixed_dictionaries(
    {
        "dtype": st.sampled_from([FP32, FP16, BF16]),
        "head_size": st.integers(1, 80),
        "value_size": st.none() | st.integers(1, 80),
        "deterministic": st.booleans(),
    }
)
BIASES = st.builds(Bias, st.sampled_from(["QK", "1K", "Q1", "11"]), st.booleans(), st.booleans())
ANY_FEATURES = st.builds(
    Features,
    columns=st.booleans(),
    dense=st.booleans(),
    softcap=st.booleans(),
    alibi=st.sampled_from([None, "linear", "sqrt"]),
    dropout=st.booleans(),
    biases=st.lists(BIASES, max_size=2).map(tuple),
    score_mod=st.booleans(),
    mask_mod=st.booleans(),
    blocks=st.booleans(),
)
LENGTHS = (
    st.integers(0, 9)
    | st.integers(10, 300)
    | st.builds(int.__add__, st.sampled_from([32, 64, 128, 192, 256]), st.integers(-1, 1))
)
DIAGONALS = st.integers(-200, 200)
WINDOW_SIDES = st.none() | st.integers(0, 200)


@st.composite
def sides(draw, side, batch, least_rows):
    """The row axes and index lists of one side."""
    lengths = draw(st.lists(LENGTHS, min_size=batch, max_size=batch))
    packed, cut_short = draw(st.booleans()), draw(st.booleans())
    left_padded = side == "k" and draw(st.booleans())
    gaps = st.lists(st.integers(0, 70), min_size=batch, max_size=batch)
    starts = draw(gaps) if left_padded else [0] * batch
    tails = draw(gaps) if cut_short else [0] * batch
    slots = [sum(parts) for parts in zip(starts, lengths, tails, strict=True)]

    indices = {f"seqlens_{side}": lengths} if cut_short else {}
    if left_padded:
        indices["starts_k"] = starts
    if not packed:
        return (batch, max(least_rows, *slots)), indices
    before, after = draw(st.tuples(st.integers(0, 40), st.integers(0, 40)))
    indices[f"cu_seqlens_{side}"] = [before + sum(slots[:count]) for count in range(batch + 1)]
    return (before + sum(slots) + after,), indices


@st.composite
def cases(draw, backend, features=None, as_on_gpu=False):
    """Calls with both passes. `as_on_gpu` holds the CPU, too, to the back end's dtype and sizes."""
    as_on_gpu |= backend.is_gpu
    scales = st.none() | st.floats(0.01, 0.5)
    out_dtype = None
    if not as_on_gpu:
        backend = backend.but(**draw(CPU_ONLY_CHOICES))
        # Nothing so small that gradients are subnormal in fp32, where the CPU flushes them to zero.
        scales |= st.just(0.0) | st.floats(-0.5, -1e-20)
        out_dtype = draw(st.sampled_from([None, FP32]))

    batch, key_heads, group = (draw(st.integers(1, most)) for most in (4, 2, 3))
    # A bias of one row or column would be constant along it, and so of another kind.
    least_rows = 2 if features and as_on_gpu else 0
    query_rows, query_indices = draw(sides("q", batch, least_rows))
    key_rows, key_indices = draw(sides("k", batch, least_rows))
    per_sequence = st.lists(DIAGONALS, min_size=batch, max_size=batch)
    options = {
        "scale": draw(scales),
        "causal": draw(st.booleans()),
        "window": draw(st.none() | st.tuples(WINDOW_SIDES, WINDOW_SIDES)),
        "align": draw(st.sampled_from(["bottom_right", "top_left"]) | DIAGONALS | per_sequence),
        "max_seqlen_q": draw(st.none() | LENGTHS),
        "max_seqlen_k": draw(st.none() | LENGTHS),
        "out_dtype": out_dtype,
        **query_indices,
        **key_indices,
    }
    for name, value in options.items():
        if isinstance(value, list):
            options[name] = backend.indices(value, draw(st.sampled_from([torch.int32, torch.int64])))

    heads = (key_heads * group, key_heads)
    case = backend.case(query_rows, key_rows, heads, lse_gradient=draw(st.booleans()), **options)
    if features:
        case = with_features(case, features, draw(st.integers(0, 10_000)))
    return draw(restrided(case.with_padding(torch.nan), ["q", "k", "v", "grad_out"]))


@st.composite
def restrided(draw, case, names):
    """Masks, biases and the named tensors, some of them in other layouts."""

    def moved(grid):
        kind = draw(st.none() | st.sampled_from(list(GRID_STRIDES)))
        return GRID_STRIDES[kind](grid) if kind else grid

    case = case.with_biases(moved)
    if "mask" in case.options:
        case = case.but(mask=moved(case.options["mask"]))
    strides = draw(st.dictionaries(st.sampled_from(names), st.sampled_from(list(STRIDES))))
    return case.but(**{name: STRIDES[kind](getattr(case, name)) for name, kind in strides.items()})


@st.composite
def steps(draw, backend, features=None, fp8=False, one_tile=False, as_on_gpu=False):
    """Forward passes against a cache. `one_tile` keeps a GPU to the decode kernel's smallest tile."""
    as_on_gpu |= backend.is_gpu
    out_dtype = None
    if not as_on_gpu:
        backend = backend.but(**draw(CPU_ONLY_CHOICES))
        fp8 = backend.dtype != FP32 and draw(st.booleans())
        out_dtype = draw(st.sampled_from([None, FP32]))
    batch, key_heads = draw(st.integers(1, 5)), draw(st.integers(1, 2))
    group = draw(st.sampled_from([1, 2, 3, 4, 7] + [8, 20] * (not one_tile)))
    counts = st.integers(0, 16 // group) if one_tile else st.integers(0, 3) | st.integers(0, 17) | LENGTHS

    def for_each(strategy):
        return draw(st.lists(strategy, min_size=batch, max_size=batch))

    queries, lengths = for_each(counts), for_each(LENGTHS | st.integers(300, 2500))
    options = {
        "seqlens_k": lengths,
        "scale": draw(st.none() | st.floats(0.01, 0.5)),
        "causal": draw(st.booleans()),
        "window": draw(st.none() | st.tuples(WINDOW_SIDES | st.integers(200, 2000), WINDOW_SIDES)),
        "align": draw(st.sampled_from(["bottom_right"] * 3 + ["top_left", for_each(st.integers(-20, 2000))])),
        "max_seqlen_q": draw(st.sampled_from([max(queries)] + [None, 1] * (not one_tile))),
        "max_seqlen_k": draw(st.none() | LENGTHS),
        "batch_invariant": not one_tile and draw(st.booleans()),
        "out_dtype": out_dtype,
    }
    # A bias of one row or column would be constant along it, and so of another kind.
    query_rows, capacity = (batch, max(2, *queries)), max(2, *lengths) + draw(st.integers(0, 300))
    query_layout = draw(st.sampled_from(["dense", "padded", "packed"]))
    if query_layout == "padded":
        options["seqlens_q"] = queries
    elif query_layout == "packed":
        query_rows, options["cu_seqlens_q"] = (sum(queries) + draw(st.integers(0, 3)),), boundaries(queries)
    if draw(st.integers(0, 3)) == 3:
        options["starts_k"], capacity = for_each(st.integers(0, 70)), capacity + 70

    seed = draw(st.integers(0, 10_000))
    case = backend.case(query_rows, (batch, capacity), (key_heads * group, key_heads), seed=seed, **options)
    case = case.forward_only()
    if page_size := draw(st.sampled_from([None, 16, 1, 5, 8, 24, 256])):
        case = paged(case, page_size, seed)
    if fp8:
        case = quantised(case, draw(st.sampled_from(["", "H", "B1", "BH"])), seed)
    if features:
        case = with_features(case, features, seed)
    return draw(restrided(case.with_padding(torch.nan), ["q"] if one_tile else ["q", "k", "v"]))


def check_drawn(strategy, name, count, is_gpu, check=check):
    @seed(zlib.crc32(name.encode()))
    @settings(
        max_examples=count,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
        # Shrinking takes hundreds of calls, and the failure already describes its case.
        phases=[Phase.generate] if is_gpu else [Phase.generate, Phase.shrink],
    )
    @given(strategy)
    def holds(case):
        check(case)

    holds()
