"""foveal.quantise."""

import math

import pytest
import torch

import foveal
from support import fp8
from support.activations import load_activations
from support.backends import BF16, FP16, FP32, on
from support.caches import CPU_BF16, FP8, GPU_BF16, each_fp8_backend
from support.guards import guard_bands
from support.quantising import bits, check_quantised, lopsided, quantise, real_values
from support.strides import STRIDES

SIZES = [(1, 3), (24, 24), (64, 64), (80, 33), (128, 128), (192, 128), (256, 256), (576, 512)]


@each_fp8_backend
@pytest.mark.parametrize(("head_size", "value_size"), SIZES)
def test_head_sizes(backend, head_size, value_size):
    sized = backend.but(head_size=head_size, value_size=value_size, dtype=FP16 if head_size < 80 else BF16)
    with guard_bands():
        check_quantised(lopsided(sized.case((2, 150), (2, 301), (6, 2))))


LAYOUTS = {
    "packed": lambda backend: backend.packed([200, 0, 3, 140, 5], [260, 9, 300, 77, 0], (4, 2)),
    "padded": lambda backend: backend.case(
        (2, 300), (2, 300), seqlens_q=[300, 141], starts_k=[0, 37], seqlens_k=[250, 200]
    ),
    "packed-with-gaps": lambda backend: backend.case(
        (90,), (400,), cu_seqlens_q=[5, 50, 80], cu_seqlens_k=[7, 200, 390], seqlens_k=[130, 150]
    ),
    "packed-queries": lambda backend: backend.case((70,), (2, 140), cu_seqlens_q=[0, 50, 70]),
    "more-queries-than-samples": lambda backend: backend.case((1, 700), (1, 200), (3, 1)),
    "no-batch": lambda backend: backend.case((0, 9), (0, 9)),
    "no-keys": lambda backend: backend.case((2, 9), (2, 0)),
    "no-queries": lambda backend: backend.case((2, 0), (2, 9)),
}


@each_fp8_backend
@pytest.mark.parametrize("centre", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, layout, centre):
    with guard_bands():
        check_quantised(lopsided(LAYOUTS[layout](backend)).with_padding(math.nan), centre)


@each_fp8_backend
@pytest.mark.parametrize("strides", STRIDES)
def test_any_strides(backend, strides):
    case = lopsided(backend.case((2, 100), (2, 200), (4, 2)))
    moved = foveal.quantise(*map(STRIDES[strides], case.inputs))
    assert all(map(torch.equal, bits(moved), bits(quantise(case))))


@each_fp8_backend
def test_a_sequence_does_not_depend_on_the_others(backend):
    case = lopsided(backend.packed([70, 200], [150, 300], (4, 2)))
    both, alone = quantise(case), foveal.quantise(case.q[None, 70:], case.k[None, 150:], case.v[None, 150:])
    assert torch.equal(both.k[150:].float(), alone.k[0].float())
    assert torch.equal(both.shift[:, 70:], alone.shift[0])


@each_fp8_backend
@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_keys_err_least_where_the_queries_point(backend, head_size):
    case = lopsided(backend.but(head_size=head_size).case((1, 600), (1, 300), (4, 2)))
    result = quantise(case, centre=False)
    scale = result.k_scale[:, None, :, None]

    def score_error(k8):
        return torch.einsum(
            "bihgd,bjhd->bhgij", case.q.float().unflatten(2, (2, 2)), k8.float() * scale - case.k
        ).norm()

    assert score_error(result.k) < 0.65 * score_error((case.k / scale).to(FP8))


@each_fp8_backend
@pytest.mark.parametrize("rank", range(3))
def test_accuracy_on_a_real_model(backend, rank):
    layer = load_activations()[rank]
    q, k, v = (layer[name].to(backend.device) for name in "qkv")
    wide = (x.transpose(1, 2).double() for x in (q, k, v))
    exact = torch.nn.functional.scaled_dot_product_attention(*wide, is_causal=True).transpose(1, 2)

    def similarity(out):
        return torch.cosine_similarity(out.double().flatten(), exact.flatten(), 0)

    scales = {
        f"{name}_scale": x.abs().amax((1, 3)).float() / 448 for name, x in zip("qkv", (q, k, v), strict=True)
    }
    by_head = ((x / by[:, None, :, None]).to(FP8) for x, by in zip((q, k, v), scales.values(), strict=True))
    ours = similarity(foveal.quantise(q, k, v).attend(causal=True))
    assert ours >= 0.998
    assert ours > similarity(foveal.attention(*by_head, **scales, causal=True))


@each_fp8_backend
@pytest.mark.parametrize("scale", [None, 0.03])
def test_attend_gives_the_results_of_the_original_keys(backend, scale):
    case = backend.but(dtype=FP16).packed([200, 0, 140], [260, 9, 0], (4, 2), causal=True, scale=scale)
    case = case.but(k=case.k + 20)
    wanted = {"return_lse": True, "return_max": True}
    expected = foveal.attention(*case.inputs, **case.options, **wanted)
    out, lse, largest = quantise(case).attend(causal=True, scale=scale, **wanted)
    assert out.dtype == FP16
    assert (out - expected[0]).float().norm() < 0.07 * expected[0].float().norm()
    torch.testing.assert_close((lse, largest), expected[1:], rtol=0, atol=0.3)


@each_fp8_backend
def test_keys_that_keep_their_mean_take_every_option(backend):
    case = backend.case((2, 200), (2, 200), softcap=2.0, sinks=torch.ones(2, device=backend.device))
    result = quantise(case, centre=False)
    names = ["q", "k", "v", "q_scale", "k_scale", "v_scale"]
    expected = fp8.check(case.forward_only().but(**{name: getattr(result, name) for name in names}))
    assert torch.equal(result.attend(**case.options), expected["out"])


@each_fp8_backend
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("name", "qkv")
def test_a_number_that_is_not_finite_spoils_only_its_own_row(backend, name, value):
    case = backend.case((1, 100), (1, 100))
    getattr(case, name)[0, 40, 1, -1] = value
    for other, tensor in zip("qkv", real_values(case, quantise(case)), strict=True):
        assert tensor.isnan().any(-1).nonzero().tolist() == [[0, 40, 1]] * (other == name)


@each_fp8_backend
@pytest.mark.parametrize("size", [0, 1e-20, 1e15])
def test_inputs_of_any_size(backend, size):
    case = lopsided(backend.case((1, 100), (1, 100)))
    check_quantised(case.but(q=case.q * size, k=case.k * size, v=case.v * size))


@each_fp8_backend
@pytest.mark.parametrize(
    "indices",
    [
        {"cu_seqlens_k": [0, 200, 100, 300]},
        {"cu_seqlens_k": [0, 0, 100, 300], "seqlens_k": [90, 90, 90]},
        {"cu_seqlens_k": [0, 100, 200, 2**30]},
        {"cu_seqlens_q": [0, 60, 30, 90]},
    ],
)
def test_sequences_that_share_rows(backend, indices):
    case = backend.case(
        (90,), (300,), **{"cu_seqlens_q": [0, 30, 60, 90], "cu_seqlens_k": [0, 100, 200, 300]} | indices
    )
    if backend.is_gpu:
        with guard_bands():
            assert quantise(case).attend().isnan().all()
    else:
        with pytest.raises(ValueError, match=r"seqlens|sequences"):
            quantise(case)


@on(GPU_BF16)
def test_a_graph_replays_with_new_values(backend):
    case, later = (lopsided(backend.case((2, 300), (2, 300), seed=seed)) for seed in (0, 1))
    expected, graph = quantise(later).attend(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = quantise(case).attend()
    for old, new in zip(case.inputs, later.inputs, strict=True):
        old.copy_(new)
    graph.replay()
    assert torch.equal(out, expected)


@on(CPU_BF16)
def test_every_way_of_calling(backend):
    case = backend.packed([30, 10], [50, 20], (4, 2))
    layout = {name: case.options[name] for name in ("cu_seqlens_q", "cu_seqlens_k")}

    def attend(q, k, v):
        return foveal.quantise(q, k, v, **layout).attend(causal=True, return_lse=True)

    expected = attend(*case.inputs)
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, compiled(*case.inputs), expected))
    with torch.autocast("cpu", BF16), torch.no_grad():
        assert all(map(torch.equal, attend(*(x.float().requires_grad_() for x in case.inputs)), expected))
    assert quantise(case).attend(out=torch.empty(40, 4, 24)).dtype == FP32


X = torch.zeros(1, 4, 2, 16, dtype=BF16)


@pytest.mark.parametrize(
    ("inputs", "options", "error", "message"),
    [
        ((X.float(),) * 3, {}, TypeError, "q has dtype float32.* float16 or bfloat16"),
        ((X, X.half(), X), {}, TypeError, "k has dtype float16.* like q"),
        ((X, X, None), {}, TypeError, "v has type NoneType"),
        ((X, X[..., :8], X), {}, ValueError, "k has shape"),
        ((X[0, 0, 0],) * 3, {}, ValueError, "q has shape"),
        ((X,) * 3, {"seqlens_k": [4]}, TypeError, "seqlens_k has type list"),
        ((X,) * 3, {"seqlens_k": torch.tensor([5])}, ValueError, "seqlens_k"),
        ((X, X.clone().requires_grad_(), X), {}, ValueError, "k requires grad"),
    ],
)
def test_refusals(inputs, options, error, message):
    with pytest.raises(error, match=message):
        foveal.quantise(*inputs, **options)


@pytest.mark.parametrize(
    "options", [{"softcap": 5.0}, {"sinks": torch.ones(2)}, {"score_mod": lambda s, b, h, i, j: s}]
)
def test_centred_keys_refuse_what_their_mean_would_change(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} is given.*centre=False"):
        foveal.quantise(X, X, X).attend(**options)


def test_lengths_must_be_known_when_quantising():
    with pytest.raises(ValueError, match="seqlens_k is given, but quantise"):
        foveal.quantise(X, X, X).attend(seqlens_k=torch.tensor([2]))
