"""One bias or two, and their gradients."""

import itertools

import pytest
import torch

import foveal
from support.accuracy import Expected, assert_identical
from support.backends import BF16, CPU, FP16, FP32, cpu_only
from support.cases import check, check_same, run
from support.explicit import both_passes
from support.features import (
    D64,
    D128,
    EVOFORMER,
    FP32_BIAS,
    FP32_KEY_BIAS,
    FROZEN_BIAS,
    FULL_BIAS,
    KERNELS,
    KEY_BIAS,
    Bias,
    biased,
    normal,
    on_kernels,
    on_pairs,
    with_biases,
)
from support.strides import GRID_STRIDES

EACH_CPU_DTYPE = (CPU, CPU.but(dtype=FP16), CPU.but(dtype=BF16))
ONLY_BIASES = [features for features in KERNELS if features == biased(*features.biases)]
ONE_BIAS, TWO_BIASES = ([each for each in ONLY_BIASES if len(each.biases) == count] for count in (1, 2))

one_tiling = on_kernels(FULL_BIAS, where=lambda backend: backend == D128)


@on_pairs(ONE_BIAS, cpu=[CPU.but(dtype=BF16)])
def test_every_broadcast_pattern(backend, features):
    for leading, keys in (("BH", 200), ("1H", 203), ("B1", 136), ("11", 131)):
        case = backend.case((3, 140), (3, keys), heads=(4, 2), causal=leading == "B1", lse_gradient=True)
        check(with_biases(case, features.biases, [leading]))


@cpu_only
@pytest.mark.parametrize("pattern", [*map("".join, itertools.product("B1", "H1", "Q1", "K1"))])
def test_every_broadcast_pattern_in_fp32(backend, pattern):
    case = backend.case((3, 140), (3, 203), heads=(4, 2), lse_gradient=True)
    check(case.but(bias=normal(case, pattern)))


@one_tiling
def test_lower_ranks_align_right(backend):
    # With as many sequences as heads, only the values show which axis was taken.
    case = backend.case((2, 70), (2, 90))
    for pattern in ("HQK", "QK", "K") if backend.is_gpu else ("HQK", "QK", "K", "H11", "Q1", ""):
        check(case.but(bias=normal(case, pattern)))


@on_pairs(TWO_BIASES, cpu=[CPU, CPU.but(dtype=BF16)])
@pytest.mark.parametrize("leading", [("B1", "1H"), ("BH", "BH"), ("11", "B1")], ids="-".join)
@pytest.mark.one_gpu_case_in(2)
def test_two_biases(backend, features, leading):
    case = backend.case((3, 150), (3, 168), heads=(4, 2), window=(100, 60))
    check(with_biases(case, features.biases, leading))


@cpu_only
@pytest.mark.parametrize("axes", [*itertools.product(["QK", "1K", "Q1", "11"], repeat=2)], ids="-".join)
def test_every_pair_of_biases(backend, axes):
    case = backend.case((2, 70), (2, 130), heads=(4, 2), lse_gradient=True)
    check(with_biases(case, [Bias(each) for each in axes], ["1H", "B1"]))


@one_tiling
def test_a_list_or_tuple_of_one(backend):
    case = backend.case((2, 70), (2, 90))
    bias = normal(case, "BHQK")
    for container in (list, tuple):
        check_same(case.but(bias=bias), case.but(bias=container([bias])))


@on_kernels(FULL_BIAS)
@pytest.mark.parametrize(("queries", "keys"), [(384, 512), (257, 383), (300, 2), (2, 300), (400, 260)])
@pytest.mark.one_gpu_case_in(2)
def test_aligned_and_odd_lengths(backend, queries, keys):
    case = backend.case((2, queries), (2, keys), causal=queries == 400)
    check(case.but(bias=normal(case, "1HQK")))


@on_pairs([FULL_BIAS, FP32_BIAS, KEY_BIAS], where=lambda backend: backend == D128)
@pytest.mark.parametrize("strides", GRID_STRIDES)
@pytest.mark.one_gpu_case_in(2)
def test_any_strides(backend, features, strides):
    for queries in (136, 264):
        case = with_biases(backend.case((2, queries), (2, 208)), features.biases, ["BH"])
        check_same(case, case.with_biases(GRID_STRIDES[strides]))


@one_tiling
@pytest.mark.parametrize("pattern", ["11QK", "BH1K", "BHQ1"])
def test_an_expanded_bias_gets_a_gradient_of_its_full_shape(backend, pattern):
    case = backend.case((2, 264), (2, 200))
    bias = normal(case, pattern).expand(2, 2, 264, 200)
    check_same(case.but(bias=bias.contiguous()), case.but(bias=bias))


@one_tiling
def test_a_relative_bias_whose_rows_overlap_in_memory(backend):
    case = backend.case((1, 264), (1, 200))
    check(case.but(bias=normal(case, "QK").as_strided((2, 264, 200), (1000, 1, 1))))


@on_pairs(ONLY_BIASES, where=lambda backend: backend.head_size == 128)
def test_nan_in_padding_changes_nothing(backend, features):
    count = len(features.biases)
    padded = backend.case(
        (3, 200), (3, 264), seqlens_q=[131, 0, 190], starts_k=[3, 0, 100], seqlens_k=[200, 9, 129]
    )
    packed = backend.packed([270, 0, 131, 9], [141, 9, 293, 0], heads=(4, 2), causal=True, lse_gradient=True)
    for case, leading in ((padded, "BH"), (packed, "1H")):
        check(with_biases(case, features.biases, [leading] * count).with_padding(torch.nan))


@on_pairs([FULL_BIAS, FP32_BIAS, FROZEN_BIAS], cpu=EACH_CPU_DTYPE)
def test_minus_infinity_hides(backend, features):
    case = with_biases(backend.case((2, 300), (2, 400), lse_gradient=True), features.biases, ["BH"])
    (bias,) = case.biases
    bias.masked_fill_(bias > 1, -torch.inf)
    bias[0, 0, ::7] = bias[1, :, 128:256] = bias[0, 1, :, :257] = bias[1, 0, :, 130:] = -torch.inf
    check(case)


@on_pairs([KEY_BIAS, FP32_KEY_BIAS, biased(Bias("Q1"))])
def test_minus_infinity_hides_whole_rows_or_columns(backend, features):
    case = with_biases(backend.case((3, 200), (3, 200)), features.biases, ["B1"])
    (bias,) = case.biases
    bias.view(3, 200)[0, :130] = bias[1] = -torch.inf
    check(case)


@on_pairs([biased(Bias("11", fp32=True)), biased(Bias("Q1"))], cpu=EACH_CPU_DTYPE)
@pytest.mark.parametrize("sink", [3.0, 14.0])
def test_a_bias_that_is_the_same_for_all_keys_beside_a_sink(backend, features, sink):
    """The heavier sink leaves so little to the keys that an fp16 output has few digits."""
    sinks = torch.full((4,), sink, device=backend.device)
    dense = backend.case((2, 200), (2, 150), heads=(4, 2), causal=True, sinks=sinks)
    packed = backend.packed([140, 3, 70], [9, 0, 200], heads=(4, 2), lse_gradient=True, sinks=sinks)
    for case in dense, packed:
        check(with_biases(case, features.biases, ["BH"]).but(frozen=("dsinks",)))


def mean_of_v(case):
    return case.v.double().mean(1, keepdim=True)


@on_pairs([FULL_BIAS, FP32_BIAS], cpu=EACH_CPU_DTYPE)
def test_a_finite_bias_across_a_row_is_a_number(backend, features):
    case = with_biases(backend.case((1, 200), (1, 300)), features.biases, ["1H"])
    (bias,) = case.biases
    number = torch.finfo(bias.dtype)
    for row, value in ((3, number.min), (130, max(-1e9, number.min)), (199, number.max)):
        bias[:, :, row] = value
    # Beside ordinary scores it hides, here in the first tiles, while the running maximum is still huge.
    bias[:, :, 50:70, :260] = number.min
    out = check(case)["out"]
    if bias.dtype != FP16:
        error = out[:, [3, 130, 199]] - mean_of_v(case)
        assert error.abs().max() <= torch.finfo(backend.dtype).eps


@on_pairs(
    [KEY_BIAS, FP32_KEY_BIAS, EVOFORMER],
    cpu=[CPU, CPU.but(dtype=BF16)],
    where=lambda backend: backend in (D64, D128),
)
def test_a_padded_protein_row(backend, features):
    """A key bias of -1e9 on all of one sequence. A plain LSE would make its dV too large by the key count."""
    case = backend.case((3, 200), (3, 200))
    case = with_biases(case, features.biases, ["B1", "1H"][: len(features.biases)])
    key_bias = case.biases[0].zero_()
    key_bias[1] = key_bias[2, ..., 150:] = -1e9
    results = check(case)
    if key_bias.dtype == FP16:  # which makes -1e9 -inf, and the rows empty
        assert not results["out"][1].any()
        assert not results["dv"][1].any()
        return
    eps = torch.finfo(backend.dtype).eps
    assert (results["out"] - mean_of_v(case))[1].abs().max() <= eps
    assert (results["dv"] - case.grad_out.double().mean(1, keepdim=True))[1].abs().max() <= 2 * eps


@on_kernels(biased(Bias(), Bias()))
def test_two_biases_are_added_in_order(backend):
    """The first rounds the dot product away, and the second takes the first away again."""
    case = backend.case((1, 140), (1, 200))
    first = torch.full_like(normal(case, "1HQK"), 2.0**40)
    out = run(case.but(bias=(first, -first)))["out"]
    assert (out - mean_of_v(case)).abs().max() <= torch.finfo(backend.dtype).eps


@on_kernels(biased(Bias(), Bias()))
def test_two_lowest_floats_add_up_to_an_empty_row(backend):
    case = with_biases(backend.case((1, 140), (1, 200)), [Bias(), Bias()], ["1H", "11"])
    for bias in case.biases:
        bias[:, :, 5] = torch.finfo(bias.dtype).min
    assert check(case)["lse"][..., 5].isneginf().all()


@one_tiling
def test_only_the_bias_requires_a_gradient(backend):
    case = backend.case((2, 140), (2, 200))
    bias = normal(case, "1HQK").requires_grad_()
    foveal.attention(*case.inputs, bias=bias).backward(case.grad_out)
    Expected(case.but(bias=bias)).check({"dbias0": bias.grad})


@cpu_only
def test_one_tensor_as_both_biases(backend):
    case = backend.case((2, 70), (2, 90))
    bias = normal(case, "1HQK").requires_grad_()
    foveal.attention(*case.inputs, bias=(bias, bias)).backward(case.grad_out)
    Expected(case.but(bias=(bias, bias))).check({"dbias0": bias.grad / 2})


@on_kernels(FP32_BIAS, cpu=[CPU.but(dtype=BF16)], where=lambda backend: backend == D128)
def test_autocast_never_narrows_a_bias(backend):
    case = backend.case((2, 70), (2, 90))
    case = case.but(bias=normal(case, "1HQK", FP32) + 1000)
    with torch.autocast(backend.device.type, BF16):
        out, lse = foveal.attention(*(x.float() for x in case.inputs), return_lse=True, **case.options)
    assert_identical({"out": out, "lse": lse}, run(case, backward=False))


@on_kernels(FULL_BIAS, where=lambda backend: backend == D64)
@pytest.mark.parametrize("strides", ["transposed", "misaligned", "wide-pitch"])
def test_callers_gradient_buffer_is_filled_and_nothing_between_its_elements(backend, strides):
    for leading in ("BH", "11"):
        case = backend.case((2, 264), (2, 200), causal=True, seqlens_k=[200, 77])
        case = with_biases(case, [Bias()], [leading])
        results = both_passes(case, arrange=GRID_STRIDES[strides])
        Expected(case).check(results)
        memory = case.q.new_empty(0).set_(results["dbias0"].untyped_storage())
        assert (~memory.isnan()).sum() == results["dbias0"].numel()


@on_kernels(EVOFORMER)
def test_two_batch_axes(backend):
    """As in an Evoformer, a key bias [B,N,1,1,S] and a pair bias [B,1,H,S,S]."""
    parts = [
        with_biases(backend.case((3, 150), (3, 150), seed=seed), EVOFORMER.biases, ["B1", "1H"], 2 * seed)
        for seed in range(2)
    ]
    stacked = {
        name: torch.stack([getattr(part, name) for part in parts]) for name in ("q", "k", "v", "grad_out")
    }
    biases = tuple(map(torch.stack, zip(*(part.biases for part in parts), strict=True)))
    results = both_passes(parts[0].but(**stacked, bias=biases), two_batch_axes=True)
    for outer, part in enumerate(parts):
        Expected(part).check({name: tensor[outer] for name, tensor in results.items()})


@on_pairs([FULL_BIAS, KEY_BIAS], cpu=[], where=lambda backend: backend != D64)
def test_blocks_take_several_tiles_each(backend, features):
    case = backend.case((5, 900), (5, 904), heads=(8, 4), causal=True)
    check(with_biases(case, features.biases, ["1H"]))
