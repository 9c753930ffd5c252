"""The private forward and backward, on which adapters and context parallelism build."""

import math
import re

import pytest
import torch

from foveal._attention import _explicit
from foveal.masks import ColumnMask
from support import reference
from support.accuracy import Expected, assert_identical
from support.backends import BF16, CPU, FP16, FP32, GPU, GPU_TILINGS, each_backward, each_dtype, on
from support.cases import FORWARD, GRADIENTS, nan_like, poisoned_allocations, repeatable
from support.explicit import both_passes, workspace_bytes
from support.features import D64, D128, EVERYTHING, on_kernels, with_biases, with_features, with_sinks
from support.strides import STRIDES, Guarded, restride


def typical_cases(backend, **options):
    cases = [
        backend.case((2, 200), (2, 150), heads=(4, 2), causal=True, lse_gradient=True, **options),
        backend.case(
            (300,), (400,), cu_seqlens_q=[3, 140, 140, 290], cu_seqlens_k=[9, 99, 200, 390], **options
        ).with_padding(torch.nan),
    ]
    return cases + [case.lengthened() for case in cases if backend.is_gpu]


@each_dtype
@pytest.mark.parametrize("scale", [None, 2.0])
def test_stats_are_a_score_near_the_top_and_the_rest_of_the_lse(backend, scale):
    for case in typical_cases(backend, scale=scale):
        with poisoned_allocations():
            out, lse, stats = _explicit.forward(*case.inputs, **case.options)
        assert (stats.shape, stats.dtype) == ((*lse.shape, 2), FP32)
        expected = Expected(case)
        expected.check({"out": out, "lse": lse})
        expected.check({"lse": stats.double().sum(-1)})

        top = reference.rows_as_lse(expected.top_score)
        empty = top.isneginf()
        assert empty.any()
        assert (stats[empty] == stats.new_tensor([-torch.inf, 0])).all()
        below_top = (top - stats[..., 0])[~empty]
        assert below_top.min() >= -1e-3
        # A GPU's lazy row max may lag as far as the range of P's dtype allows.
        slack = {BF16: 32, FP16: 15}.get(backend.dtype, 8) * math.log(2) if backend.is_gpu else 6
        assert below_top.max() <= slack + 1e-3


@each_backward
@pytest.mark.parametrize("saved", ["stats", "lse"])
def test_backward_from_stats_or_a_plain_lse(backend, saved):
    for case in typical_cases(backend):
        Expected(case).check(both_passes(case, saved=saved))


@on(CPU.but(dtype=BF16), GPU, GPU_TILINGS[1], GPU_TILINGS[2], GPU_TILINGS[3])
def test_fp32_gradients(backend):
    for case in typical_cases(backend, out_dtype=FP32):
        results = both_passes(case, grad_dtype=FP32)
        Expected(case).check(results)
        for name in GRADIENTS:
            assert results[name].dtype == FP32
            values = results[name][results[name] != 0]
            assert (values != values.to(backend.dtype)).float().mean() > 0.9, f"{name} was rounded"


@on(CPU, CPU.but(dtype=BF16), GPU, GPU_TILINGS[4], GPU.but(dtype=BF16, head_size=20))
@pytest.mark.parametrize("strides", STRIDES)
@pytest.mark.one_gpu_case_in(2)
def test_callers_buffers_are_filled_and_nothing_between_their_elements(backend, strides):
    for case in typical_cases(backend):
        out, *grads = (STRIDES[strides](nan_like(tensor)) for tensor in (case.grad_out, *case.inputs))
        results = both_passes(case, out=out, grads=tuple(grads))
        Expected(case).check(results)
        for name, buffer in zip(("out", *GRADIENTS), (out, *grads), strict=True):
            assert results[name].data_ptr() == buffer.data_ptr(), name
            memory = buffer.new_empty(0).set_(buffer.untyped_storage())
            assert memory.isnan().sum() == memory.numel() - buffer.numel(), (
                f"{name} was written between elements"
            )


@each_backward
def test_strided_saved_results(backend):
    case = typical_cases(backend)[0]
    out, lse, stats = _explicit.forward(*case.inputs, **case.options)
    expected = Expected(case)
    for saved in (
        {"lse": restride(lse, [2, 1, 0], offset=1)},
        {"stats": restride(stats, [3, 0, 2, 1], offset=1)},
    ):
        grads = _explicit.backward(
            case.grad_out,
            *case.inputs,
            STRIDES["odd-pitch"](out),
            grad_lse=case.grad_lse,
            **saved,
            **case.options,
        )
        expected.check(dict(zip(GRADIENTS, grads, strict=True)))


@each_backward
def test_backward_writes_none_of_its_inputs(backend):
    case = typical_cases(backend)[0]
    out, _, stats = _explicit.forward(*case.inputs, **case.options)
    saved = {"out": out.clone(), "stats": stats.clone()}
    _explicit.backward(case.grad_out, *case.inputs, out, stats=stats, grad_lse=case.grad_lse, **case.options)
    assert_identical({"out": out, "stats": stats}, saved)


@each_backward
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0xFF])
def test_workspace_contents_do_not_matter_and_its_size_is_enough(backend, byte):
    odd = typical_cases(backend)[0]
    for case in (*typical_cases(backend), odd.but(k=STRIDES["misaligned"](odd.k))):
        size = workspace_bytes(case)
        workspace = Guarded(torch.full((size,), byte, dtype=torch.uint8, device=backend.device), 0xA5)
        Expected(case).check(both_passes(case, workspace=workspace.tensor))
        assert workspace.intact()


@each_backward
def test_a_stale_workspace_is_as_good_as_a_fresh_one(backend):
    many, few = (backend.packed(lengths, lengths, causal=True) for lengths in ([9, 40] * 64, [33, 140] * 8))
    few = few.lengthened() if backend.is_gpu else few
    size = max(workspace_bytes(many), workspace_bytes(few))
    workspace = torch.zeros(size, dtype=torch.uint8, device=backend.device)
    fresh = both_passes(few, workspace=workspace.clone())
    both_passes(many, workspace=workspace)
    for _ in range(2):
        stale = both_passes(few, workspace=workspace)
        Expected(few).check(stale)
        assert_identical(stale, fresh, repeatable(few))


@each_backward
@pytest.mark.parametrize(
    "mask",
    [
        {"causal": True, "align": "top_left"},
        {"window": (90, 30), "align": 40},
        {"causal": True, "align": [-9, 70]},
    ],
    ids=["causal", "window", "diagonals"],
)
@pytest.mark.parametrize(("first_query", "first_key"), [(0, 70), (130, 0), (150, 101)])
@pytest.mark.one_gpu_case_in(2)
def test_origin_moves_the_mask(backend, mask, first_query, first_key):
    case = backend.case((2, 300), (2, 350), **mask)
    align = 0 if mask["align"] == "top_left" else case.options["align"]
    results = both_passes(case, origin=(3, 5, first_query, first_key))
    Expected(case.but(align=align + first_query - first_key)).check(results)


@on(CPU, GPU)
def test_shards_add_up_to_the_whole(backend):
    """The steps of a ring: merge each key shard's forward, then give every shard the merged results."""
    case = backend.case((1, 300), (1, 300), heads=(4, 2), causal=True, align="top_left", out_dtype=FP32)
    shards = [slice(0, 130), slice(130, 300)]
    results = {name: torch.zeros_like(x, dtype=FP32) for name, x in zip(GRADIENTS, case.inputs, strict=True)}
    merged = []
    for rows in shards:
        calls = [
            ((case.q[:, rows], case.k[:, keys], case.v[:, keys]), {"origin": (0, 0, rows.start, keys.start)})
            for keys in shards
        ]
        parts = [_explicit.forward(*inputs, **origin, **case.options) for inputs, origin in calls]
        lse = torch.stack([part[1] for part in parts]).logsumexp(0)
        out = sum(part[0] * reference.lse_as_rows((part[1] - lse).exp()) for part in parts)
        merged.append((out, lse))
        for keys, (inputs, origin) in zip(shards, calls, strict=True):
            options = {name: value for name, value in case.options.items() if name != "out_dtype"}
            grads = _explicit.backward(
                case.grad_out[:, rows], *inputs, out, lse=lse, grad_dtype=FP32, **origin, **options
            )
            for name, at, grad in zip(GRADIENTS, (rows, keys, keys), grads, strict=True):
                results[name][:, at] += grad
    outs, lses = zip(*merged, strict=True)
    Expected(case).check(results | {"out": torch.cat(outs, 1), "lse": torch.cat(lses, -1)})


@each_backward
@pytest.mark.parametrize("order", [(0, 1, 2, 3, 4), (1, 0, 2, 3, 4), (0, 2, 1, 3, 4)], ids=str)
@pytest.mark.parametrize("ragged", [False, True], ids=["dense", "ragged"])
@pytest.mark.one_gpu_case_in(2)
def test_two_batch_axes(backend, order, ragged):
    lengths = {"seqlens_q": [300, 0, 5, 129, 64, 1], "seqlens_k": [3, 70, 150, 0, 131, 150]} if ragged else {}
    flat = backend.case((6, 300), (6, 150), heads=(4, 2), causal=True, lse_gradient=True, **lengths)
    # Unused entries at the end of the second axis keep the two from merging into one.
    tensors = {
        name: restride(getattr(flat, name).unflatten(0, (2, 3)), order, margins={-4: 1})
        for name in ("q", "k", "v", "grad_out")
    }
    results = both_passes(
        flat.but(**tensors, grad_lse=flat.grad_lse.unflatten(0, (2, 3))), two_batch_axes=True
    )
    assert {tensor.shape[:2] for tensor in results.values()} == {(2, 3)}
    Expected(flat).check({name: tensor.flatten(0, 1) for name, tensor in results.items()})


@pytest.mark.parametrize("shared_axis", [0, 1])
def test_keys_expanded_over_one_of_two_batch_axes(backend, shared_axis):
    flat = backend.case((6, 70), (6, 150))
    q, k, v, grad_out = (tensor.unflatten(0, (2, 3)) for tensor in (*flat.inputs, flat.grad_out))
    k, v = (tensor.narrow(shared_axis, 0, 1).expand_as(tensor) for tensor in (k, v))
    results = both_passes(flat.but(q=q, k=k, v=v, grad_out=grad_out), two_batch_axes=True)
    expected = Expected(flat.but(k=k.flatten(0, 1), v=v.flatten(0, 1)))
    expected.check({name: results[name].flatten(0, 1) for name in FORWARD + GRADIENTS})


@on_kernels(EVERYTHING, where=lambda backend: backend.head_size == 128)
@pytest.mark.parametrize("saved", ["stats", "lse"])
def test_features_in_a_dirty_workspace_of_the_least_size(backend, saved):
    for seed, case in enumerate(typical_cases(backend)[:2]):
        case = with_sinks(with_features(case, EVERYTHING, seed))
        size = workspace_bytes(case)
        workspace = Guarded(torch.full((size,), 0xFF, dtype=torch.uint8, device=backend.device), 0xA5)
        Expected(case).check(both_passes(case, saved=saved, workspace=workspace.tensor))
        assert workspace.intact()


@on_kernels(EVERYTHING, where=lambda backend: backend in (D64, D128))
def test_a_shard_with_features_computes_its_part_of_the_whole(backend):
    """The whole's mask hides the keys before the shard, and no gradient comes from the queries before it."""
    whole = backend.case((2, 400), (2, 350), heads=(4, 2), window=(200, None), align=-30)
    whole = with_biases(with_features(whole, EVERYTHING), EVERYTHING.biases, ["BH", "BH"])
    i, j = 144, 48
    mask = torch.ones(400, 350, dtype=torch.bool, device=backend.device)
    mask[:, :j] = False
    whole.grad_out[:, :i] = 0
    hidden = whole.options["column_mask"].hidden[:1, :1]
    slopes = whole.options["alibi_slopes"].expand(2, 4)
    whole = whole.but(mask=mask, column_mask=ColumnMask(hidden, causal=True), alibi_slopes=slopes, sinks=None)

    queries, keys = (slice(1, 2), slice(i, None), slice(2, 4)), (slice(1, 2), slice(j, None), slice(1, 2))
    scores = (slice(1, 2), slice(2, 4), slice(i, None), slice(j, None))
    key_bias = (*scores[:2], slice(None), scores[3])
    shard = whole.but(
        q=whole.q[queries],
        k=whole.k[keys],
        v=whole.v[keys],
        grad_out=whole.grad_out[queries],
        mask=mask[i:, j:],
        column_mask=ColumnMask(hidden[:, :, j:], causal=True),
        alibi_slopes=slopes[scores[:2]],
        bias=(whole.biases[0][scores], whole.biases[1][key_bias]),
    )
    results = both_passes(whole)
    places = {"lse": scores[:3], "dk": keys, "dv": keys, "dbias0": scores, "dbias1": key_bias}
    for name, part in both_passes(shard, origin=(1, 2, i, j)).items():
        results[name][places.get(name, queries)] = part
    Expected(whole).check(results)


def test_refusals(backend):
    case = backend.case((2, 20), (2, 30))
    out, lse, stats = _explicit.forward(*case.inputs)
    grads = [torch.empty_like(tensor) for tensor in case.inputs]
    bias = case.q.new_zeros(20, 30)

    def forward(**options):
        _explicit.forward(*case.inputs, **options)

    def backward(grad_out=case.grad_out, **options):
        _explicit.backward(grad_out, *case.inputs, out, **options)

    for call, options, error, words in [
        (forward, {"out": out[:, 1:]}, ValueError, "out has shape [2, 19,"),
        (forward, {"out": out[:1].expand_as(out)}, ValueError, "out overlaps itself"),
        (forward, {"out": case.q}, ValueError, "out shares memory with q"),
        (forward, {"origin": (0, 0, 5, 0), "causal": True}, ValueError, "align"),
        (forward, {"origin": (0, 0, -1, 0), "align": 0}, ValueError, "origin"),
        (forward, {"two_batch_axes": True}, ValueError, "5 axes"),
        (backward, {}, ValueError, "exactly one of lse and stats"),
        (backward, {"lse": lse, "stats": stats}, ValueError, "exactly one of lse and stats"),
        (backward, {"lse": lse.half()}, TypeError, "lse has dtype float16"),
        (backward, {"stats": lse}, ValueError, "stats has shape"),
        (backward, {"lse": lse, "grad_lse": lse.mT}, ValueError, "grad_lse has shape"),
        (backward, {"lse": lse, "grad_out": out[:1]}, ValueError, "grad_out has shape"),
        (backward, {"lse": lse, "grads": (grads[0], grads[1], grads[1])}, ValueError, "shares memory"),
        (backward, {"lse": lse, "grad_bias": (lse, None)}, ValueError, "no bias[0]"),
        (
            backward,
            {"lse": lse, "bias": bias, "grad_bias": (bias[:1].clone(), None)},
            ValueError,
            "grad_bias[0]",
        ),
        (backward, {"lse": lse, "bias": bias, "grad_bias": (bias, None)}, ValueError, "shares memory"),
        (backward, {"lse": lse, "grad_sinks": lse.new_empty(2)}, ValueError, "no sinks"),
    ]:
        with pytest.raises(error, match=re.escape(words)):
            call(**options)
