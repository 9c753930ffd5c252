"""foveal.compat.paddle, with Paddle's tensors and with PyTorch's."""

import functools
import importlib
import inspect
import math
import os
import subprocess
import sys
import types
import warnings
import weakref
from unittest import mock

import pytest
import torch

import foveal
from foveal import _native
from foveal.compat import paddle as ours
from foveal.compat.paddle import _call, _entries, kernels
from support import dropout
from support.accuracy import Expected
from support.backends import BF16, CPU, FP16, GPU, boundaries, cpu_only
from support.cases import GRADIENTS
from support.hard_inputs import with_a_heavy_first_key

VERSION, DETERMINISTIC = "FLAGS_flash_attn_version", "FLAGS_cudnn_deterministic"


class TorchSide:
    def tensor(self, x, learned=False):
        return x.detach().requires_grad_(learned)

    def to_torch(self, x):
        return x.detach()

    def grad(self, out, inputs, grad_out, **options):
        return torch.autograd.grad(out, inputs, grad_out, **options)

    def seed(self, number):
        torch.manual_seed(number)


class PaddleSide:
    def __init__(self, paddle):
        self.paddle, self.seed = paddle, paddle.seed

    def tensor(self, x, learned=False):
        tensor = self.paddle.from_dlpack(torch.to_dlpack(x.detach().contiguous().clone()))
        tensor.stop_gradient = not learned
        return tensor

    def to_torch(self, x):
        assert isinstance(x, self.paddle.Tensor)
        return torch.from_dlpack(self.paddle.to_dlpack(x)).clone()

    def grad(self, out, inputs, grad_out, **options):
        return self.paddle.grad(out, inputs, grad_out, **options)


@pytest.fixture(scope="module")
def paddle():
    # The import sets environment variables, which later tests' processes would inherit.
    with mock.patch.dict(os.environ), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module = pytest.importorskip("paddle")
    module.disable_signal_handler()
    return module


@pytest.fixture
def side(request, backend, monkeypatch):
    monkeypatch.delenv(VERSION, raising=False)
    monkeypatch.delenv(DETERMINISTIC, raising=False)
    return PaddleSide(request.getfixturevalue("paddle")) if request.param == "paddle" else TorchSide()


def on_sides(*backends):
    parameters = [
        pytest.param(backend, side, id=f"{backend}-{side}", marks=[pytest.mark.gpu] * backend.is_gpu)
        for backend in backends
        for side in (["torch"] if backend.is_gpu else ["paddle", "torch"])
    ]
    return pytest.mark.parametrize(("backend", "side"), parameters, indirect=True)


both_sides, gpu_too = on_sides(CPU), on_sides(CPU, GPU)
paddle_only = pytest.mark.parametrize(("backend", "side"), [(CPU, "paddle")], indirect=True, ids=["paddle"])


def both_passes(side, case, attend):
    leaves = [side.tensor(x, learned=True) for x in (*case.inputs, *case.learned().values())]
    out = attend(*leaves)
    results = out, *side.grad(out, leaves, side.tensor(case.grad_out))
    return dict(zip(("out", *GRADIENTS, *case.learned()), map(side.to_torch, results), strict=True))


def check(side, case, attend):
    """The case's options say what `attend` must amount to."""
    __tracebackhide__ = True
    Expected(case).check(both_passes(side, case, attend))


def check_packed(side, case, attend, rows=lambda x: x):
    """`rows` turns the case's tensors into those that `attend` takes."""
    __tracebackhide__ = True
    slots = case.q.unflatten(-2, (-1, case.k.shape[-2])), case.k.unsqueeze(-3), case.v.unsqueeze(-3)
    qkv = side.tensor(rows(torch.cat(slots, -3)), learned=True)
    out = attend(qkv)
    assert list(out.shape) == list(rows(case.q).shape)
    (grad,) = side.grad(out, [qkv], side.tensor(rows(case.grad_out)))
    grad = side.to_torch(grad).reshape(*case.q.shape[:-2], -1, case.q.shape[-1])
    grads = grad.split([x.shape[-2] for x in case.inputs], -2)
    Expected(case).check(
        {"out": side.to_torch(out).reshape(case.q.shape)} | dict(zip(GRADIENTS, grads, strict=True))
    )


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def lse_of(case):
    return foveal.attention(*case.inputs, return_lse=True, **case.options)[1]


@on_sides(CPU, CPU.but(dtype=FP16), CPU.but(dtype=BF16), GPU)
def test_flash_attention(backend, side):
    case = backend.case((2, 37), (2, 50), (4, 2), causal=True, align="top_left")
    check(side, case, lambda *qkv: ours.flash_attention(*qkv, causal=True)[0])
    assert ours.flash_attention(*map(side.tensor, case.inputs))[1] is None


@on_sides(CPU.but(dtype=BF16), GPU)
def test_gradients_that_nearly_cancel(backend, side):
    case = with_a_heavy_first_key(backend.case((1, 256), (1, 256), causal=True))
    check(side, case, lambda *qkv: ours.flash_attention(*qkv, causal=True)[0])


@both_sides
@pytest.mark.parametrize(("deterministic", "align"), [("false", "bottom_right"), ("1", "top_left")])
def test_version_3_aligns_bottom_right_unless_deterministic(backend, side, monkeypatch, deterministic, align):
    monkeypatch.setenv(VERSION, "3")
    monkeypatch.setenv(DETERMINISTIC, deterministic)
    case = backend.case((2, 9), (2, 14), causal=True, align=align, scale=0.4)
    with mock.patch.object(_native, "backward", wraps=_native.backward) as spy:
        check(side, case, lambda *qkv: ours.flash_attention(*qkv, causal=True, softmax_scale=0.4)[0])
    assert bool(spy.call_args.args[1]["deterministic"]) == (deterministic == "1")
    top_left = case.but(align="top_left")
    check(side, top_left, lambda *qkv: ours.scaled_dot_product_attention(*qkv, is_causal=True, scale=0.4))


@on_sides(CPU, CPU.but(dtype=BF16), GPU)
@pytest.mark.parametrize("heads", [(2, 2), (6, 2)])
def test_qkvpacked(backend, side, heads):
    case = backend.case((2, 21), (2, 21), heads, causal=True)
    check_packed(side, case, lambda qkv: ours.flash_attn_qkvpacked(qkv, causal=True)[0])


@both_sides
def test_nothing_is_copied(backend, side):
    qkv = side.tensor(normal(2, 9, 4, 2, 8), learned=True)
    with (
        mock.patch.object(_native, "forward", wraps=_native.forward) as forward,
        mock.patch.object(_native, "backward", wraps=_native.backward) as backward,
    ):
        out, _ = ours.flash_attn_qkvpacked(qkv)
        seen = []
        qkv.register_hook(lambda grad: seen.append(grad.data_ptr()))
        out.sum().backward()
        for tensors, start in (
            (forward.call_args.args[0], qkv.data_ptr()),
            (backward.call_args.args[0][8:], seen[0]),
        ):
            assert [x.data_ptr() - start for x in tensors[:3]] == [0, 128, 192]
        assert forward.call_args.args[0][3].data_ptr() == out.data_ptr()

        views = [qkv[:, :, slot] for slot in (0, 2, 3)]
        ours.flash_attention(*views)[0].sum().backward()
        for spy in forward, backward:
            assert [x.data_ptr() for x in spy.call_args.args[0][:3]] == [x.data_ptr() for x in views]


@gpu_too
def test_unpadded(backend, side):
    """One sequence has no keys, and one no queries."""
    case = backend.packed([5, 9, 0, 12], [8, 0, 3, 7], (4, 2), causal=True, align="top_left", scale=0.3)
    starts = [side.tensor(case.options[f"cu_seqlens_{name}"]) for name in "qk"]
    check(side, case, lambda *qkv: ours.flash_attn_unpadded(*qkv, *starts, 12, 8, 0.3, causal=True)[0])


@both_sides
@pytest.mark.parametrize("padded", [False, True])
def test_varlen_qkvpacked_with_a_mask(backend, side, padded):
    lengths, mask = [5, 0, 12], normal(3, 1, 12, 12)
    starts = side.tensor(backend.indices(boundaries(lengths)))
    if padded:
        case = backend.case((3, 12), (3, 12), (4, 2), seqlens_q=lengths, seqlens_k=lengths, scale=0.3)
        case, rows = case.with_padding(math.nan), lambda x: x.flatten(0, 1)
    else:
        case, rows = backend.packed(lengths, lengths, (4, 2), scale=0.3), lambda x: x

    def public(qkv):
        longest = side.tensor(backend.indices([12]))
        return ours.flash_attn_varlen_qkvpacked(qkv, starts, starts, longest, 12, 0.3, varlen_padded=padded)[
            0
        ]

    masked = case.but(bias=mask, frozen=("dbias0",))

    def kernel(qkv):
        arguments = qkv, starts, starts, None, side.tensor(mask), 12, 12, 0.3
        out, _, lse, _ = kernels.flash_attn_varlen_qkvpacked(*arguments, varlen_padded=padded)
        expected = lse_of(masked).nan_to_num(posinf=0, neginf=math.inf)
        assert torch.equal(side.to_torch(lse), expected.transpose(0, 1).flatten(1) if padded else expected)
        return out

    check_packed(side, case, public, rows)
    check_packed(side, masked, kernel, rows)


@both_sides
def test_the_other_kernels_take_masks(backend, side):
    mask = normal(2, 4, 1, 9)
    case = backend.case((2, 9), (2, 9), (4, 2), causal=True, bias=mask).but(frozen=("dbias0",))
    given = side.tensor(mask[None])
    check(side, case, lambda *qkv: kernels.flash_attn(*qkv, None, given, 0.0, True)[0])
    check_packed(side, case, lambda qkv: kernels.flash_attn_qkvpacked(qkv, None, given, 0.0, True)[0])
    case = backend.packed([3, 6], [9, 4], (4, 2), bias=mask, scale=0.3).but(frozen=("dbias0",))
    starts = [side.tensor(case.options[f"cu_seqlens_{name}"]) for name in "qk"]
    check(side, case, lambda *qkv: kernels.flash_attn_unpadded(*qkv, *starts, None, given, 6, 9, 0.3)[0])


@both_sides
@pytest.mark.parametrize("shape", [(7, 9), (2, 7, 9), (2, 4, 1, 9)], ids=str)
def test_sdpa_masks(backend, side, shape):
    case, mask = backend.case((2, 7), (2, 9), (4, 2), causal=True, align="top_left"), normal(*shape)
    full = mask[:, None] if len(shape) == 3 else mask

    def attend(q, k, v, mask):
        return ours.scaled_dot_product_attention(q, k, v, mask, is_causal=True)

    check(side, case.but(mask=full > 0), lambda *qkv: attend(*qkv, side.tensor(mask > 0)))
    check(side, case.but(bias=full), lambda q, k, v, bias: attend(q, k, v, bias.reshape(shape)))


@both_sides
def test_sdpa_with_no_batch_axis(backend, side):
    def attend(*tensors):
        unbatched = (x[0] for x in tensors)
        return ours.scaled_dot_product_attention(*unbatched, dropout_p=0.5, training=False)[None]

    check(side, backend.case((1, 7), (1, 9)), attend)
    check(side, backend.case((1, 7), (1, 9), bias=normal(1, 2, 7, 9)), attend)


def flashmask_by_its_table(indices, queries, causal, diagonal=0):
    i, j = torch.arange(queries)[:, None], torch.arange(indices.shape[2])
    r = indices[:, :, None].unbind(-1)
    if causal:
        return ~((j > i + diagonal) | ((i >= r[0]) if len(r) == 1 else (r[0] <= i) & (i < r[1])))
    if len(r) == 2:
        return ~((i >= r[0]) | (i < r[1]))
    return ~((r[0] <= i) & (i < r[1]) | (r[2] <= i) & (i < r[3]))


@gpu_too
@pytest.mark.parametrize(("causal", "count"), [(True, 1), (True, 2), (False, 2), (False, 4)])
def test_flashmask(backend, side, causal, count):
    indices = torch.randint(
        24, (2, 2, 20, count), generator=torch.Generator().manual_seed(0), dtype=torch.int32
    )
    visible = flashmask_by_its_table(indices, 20, causal).repeat_interleave(2, 1)
    case = backend.case((2, 20), (2, 20), (4, 2), mask=visible.to(backend.device))
    given = side.tensor(indices.to(backend.device))
    check(side, case, lambda *qkv: ours.flashmask_attention(*qkv, given, causal=causal))
    check(side, case, lambda *qkv: kernels.flashmask_attention(*qkv, given, None, 0.0, causal)[0])


@both_sides
@pytest.mark.parametrize("version", [2, 3])
def test_flashmask_outputs(backend, side, monkeypatch, version):
    """The last query sees no key."""
    monkeypatch.setenv(VERSION, str(version))
    indices = torch.full((1, 1, 12, 1), 8)
    case = backend.case((1, 9), (1, 12), mask=flashmask_by_its_table(indices, 9, True, 3 * (version == 3)))
    outputs = ours.flashmask_attention(
        *map(side.tensor, (*case.inputs, indices)),
        causal=True,
        return_softmax_lse=True,
        return_seed_offset=True,
    )
    assert type(outputs) is list
    out, lse, seed_offset = map(side.to_torch, outputs)
    assert lse.shape == (1, 2, 128 if version == 2 else 9)
    assert (lse[..., 8] == (math.inf if version == 2 else -math.inf)).all()
    lse[..., 8] = -math.inf
    Expected(case).check({"out": out, "lse": lse[..., :9]})
    assert (seed_offset.tolist(), seed_offset.dtype) == ([0, 0], torch.int64)


@both_sides
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [3, (2, 0), [0, 5], (-1, 4), (4, -1)], ids=str)
def test_flashmask_windows(backend, side, window, causal):
    left, right = (window, window) if isinstance(window, int) else window
    i, j = torch.arange(15)[:, None], torch.arange(15)
    case = backend.case((2, 15), (2, 15), mask=(i - left <= j) & (j <= (i if causal else i + right)))
    check(side, case, lambda *qkv: ours.flashmask_attention(*qkv, window_size=window, causal=causal))


@both_sides
@pytest.mark.parametrize("window", [(1, 0), (1, -1)], ids=str)
def test_every_window_of_version_3_follows_the_bottom_right_diagonal(backend, side, monkeypatch, window):
    monkeypatch.setenv(VERSION, "3")
    case = backend.case((2, 3), (2, 5), window=(1, 0))
    check(side, case, lambda *qkv: ours.flashmask_attention(*qkv, window_size=window, causal=True))


@both_sides
def test_flashmask_blocks(backend, side):
    blocks = torch.tensor([[[[1, 0], [0, 1]], [[0, 1], [1, 1]]]], dtype=torch.int32)
    indices = torch.tensor([135, 2], dtype=torch.int32).expand(1, 2, 150, 2)
    visible = blocks.bool().repeat_interleave(128, 2).repeat_interleave(128, 3)[..., :140, :150]
    visible = (visible & flashmask_by_its_table(indices, 140, False)).repeat_interleave(2, 1)
    indices, blocks = side.tensor(indices), side.tensor(blocks)
    case = backend.case((1, 140), (1, 150), (4, 2), mask=visible)
    check(side, case, lambda *qkv: ours.flashmask_attention(*qkv, indices, block_mask=blocks))


@gpu_too
@pytest.mark.parametrize("keys", [30, 1])
def test_dropout_and_the_softmax(backend, side, keys):
    state = torch.tensor([12, 34])
    case = backend.case((2, 20), (2, keys), (4, 2), causal=True, align="top_left", dropout_p=0.25)
    case = case.but(rng_state=state.to(backend.device))
    options = {"dropout": 0.25, "causal": True, "fixed_seed_offset": side.tensor(state)}
    check(side, case, lambda *qkv: ours.flash_attention(*qkv, **options)[0])

    _, softmax = ours.flash_attention(*map(side.tensor, case.inputs), return_softmax=True, **options)
    scores = torch.einsum("bihd,bjhd->bhij", case.q.float(), case.k.float().repeat_interleave(2, 2))
    hidden = torch.ones_like(scores, dtype=torch.bool).triu(1)
    weights = (scores / math.sqrt(backend.head_size)).masked_fill(hidden, -math.inf).softmax(-1)
    kept = dropout.keep_mask(weights.shape, 0.25, case.options["rng_state"], backend.device)
    expected = torch.nn.functional.pad(weights.where(kept, -weights), (0, 128 - keys, 0, 108))
    torch.testing.assert_close(side.to_torch(softmax), expected.to(backend.dtype))


@both_sides
def test_the_softmax_of_packed_sequences(backend, side):
    case, mask = backend.packed([3, 6], [9, 4]), side.tensor(normal(2, 1, 6, 9))
    starts = [side.tensor(case.options[f"cu_seqlens_{name}"]) for name in "qk"]
    outputs = kernels.flash_attn_unpadded(
        *map(side.tensor, case.inputs), *starts, None, mask, 6, 9, 0.3, 0.5, False, True
    )
    out, softmax = map(side.to_torch, outputs[:2])
    assert softmax.shape == (2, 2, 128, 128)
    torch.testing.assert_close(
        out[3:], 2 * torch.einsum("hij,jhd->ihd", softmax[1, :, :6, :4].relu(), case.v[9:])
    )
    assert softmax.abs().sum().item() == pytest.approx(2 * 9)


@both_sides
def test_seeds_and_replay(backend, side):
    inputs = [*map(side.tensor, backend.case((2, 9), (2, 9)).inputs)]

    def run(state=None, is_test=False):
        out, _, _, seed_offset = kernels.flash_attn(*inputs, state, None, 0.5, False, False, is_test)
        return side.to_torch(out), seed_offset

    side.seed(5)
    (first, state), (second, _) = run(), run()
    assert not torch.equal(first, second)
    assert torch.equal(run(state)[0], first)
    side.seed(5)
    assert torch.equal(run()[0], first)
    assert torch.equal(run(is_test=True)[0], side.to_torch(ours.flash_attention(*inputs)[0]))


@paddle_only
def test_named_generators(backend, side, paddle):
    inputs = [*map(side.tensor, backend.case((2, 9), (2, 9)).inputs)]

    def run(name):
        return ours.flash_attention(*inputs, 0.5, rng_name=name)[0].tolist()

    for name in ("first", "twin"):
        paddle.framework.random.set_random_seed_generator(name, 7)
    assert run("first") == run("twin") != run("first")
    with pytest.raises(ValueError, match="rng_name is 'other'"):
        run("other")


@paddle_only
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_repeats_the_dropout(backend, side, paddle, reentrant):
    recompute = importlib.import_module("paddle.distributed.fleet.utils").recompute
    grads = []
    for wrap in (lambda f, x: f(x)), (lambda f, x: recompute(f, x, use_reentrant=reentrant)):
        side.seed(1)
        qkv = side.tensor(normal(2, 9, 3, 2, 8), learned=True)
        wrap(lambda x: ours.flash_attn_qkvpacked(2 * x, 0.5)[0], qkv).square().sum().backward()
        grads.append(side.to_torch(qkv.grad))
    assert torch.equal(*grads)


@both_sides
@pytest.mark.parametrize(
    ("q_shape", "k_shape"),
    [
        ((0, 3, 2, 8), (0, 5, 2, 8)),
        ((1, 0, 2, 8), (1, 5, 2, 8)),
        ((1, 3, 2, 8), (1, 0, 2, 8)),
        ((1, 3, 0, 8), (1, 5, 0, 8)),
        ((1, 3, 2, 0), (1, 5, 2, 0)),
    ],
    ids=str,
)
def test_zero_sizes(backend, side, q_shape, k_shape):
    leaves = [side.tensor(normal(*shape), learned=True) for shape in (q_shape, k_shape, k_shape)]
    outputs = kernels.flash_attn(*leaves, None, None, 0.5, True, True)
    results = [*map(side.to_torch, (*outputs, *side.grad(outputs[0], leaves, side.tensor(normal(*q_shape)))))]
    assert [results[index].shape for index in (0, 4, 5, 6)] == [q_shape, q_shape, k_shape, k_shape]
    assert not any(result.any() for result in results)


@both_sides
def test_empty_packed_inputs(backend, side):
    qkv, starts = side.tensor(normal(0, 4, 2, 8), learned=True), side.tensor(backend.indices([0, 0]))
    for padded in False, True:
        out, _ = ours.flash_attn_varlen_qkvpacked(qkv, starts, starts, 0, 0, 1.0, varlen_padded=padded)
        assert list(out.shape) == [0, 4, 8]
        assert list(side.grad(out, [qkv], side.tensor(normal(0, 4, 8)))[0].shape) == [0, 4, 2, 8]


@both_sides
def test_one_input_alone_may_learn(backend, side):
    case = backend.case((2, 7), (2, 9))
    k = side.tensor(case.k, learned=True)
    out, _ = ours.flash_attention(side.tensor(case.q), k, side.tensor(case.v))
    Expected(case).check({"dk": side.to_torch(side.grad(out, [k], side.tensor(case.grad_out))[0])})


@both_sides
def test_a_write_before_the_backward_is_noticed(backend, side):
    q, k = side.tensor(normal(1, 5, 2, 8), learned=True), side.tensor(normal(1, 5, 2, 8))
    out, _ = ours.flash_attention(q, k, k)
    k.add_(k)
    with pytest.raises((RuntimeError, OSError), match="modified"):
        out.sum().backward()


@paddle_only
def test_a_retained_graph_serves_paddle_grad_and_then_one_backward(backend, side, paddle):
    q = side.tensor(normal(1, 5, 2, 8), learned=True)
    loss = ours.flash_attention(q, q, q)[0].square().sum()
    grads = [paddle.grad(loss, q, retain_graph=True)[0] for _ in range(2)]
    loss.backward(retain_graph=True)
    assert grads[0].tolist() == grads[1].tolist() == q.grad.tolist()
    with pytest.raises(OSError, match=r"backward\(\) has already passed"):
        loss.backward()


@both_sides
def test_a_second_derivative_is_refused(backend, side):
    q = side.tensor(normal(1, 5, 2, 8), learned=True)
    # Paddle turns whatever a backward raises into an OSError.
    with pytest.raises((NotImplementedError, OSError), match="no double backward"):
        side.grad(ours.flash_attention(q, q, q)[0].sum(), [q], None, create_graph=True)


@both_sides
def test_refusals(backend, side, monkeypatch):
    q, starts = side.tensor(normal(1, 6, 2, 8)), side.tensor(backend.indices([0, 2, 6]))
    indices = side.tensor(torch.zeros(1, 1, 6, 1, dtype=torch.int32))
    qkv = side.tensor(normal(6, 3, 2, 8))
    for error, message, call in [
        (TypeError, "query has type list", lambda: ours.flash_attention([], q, q)),
        (TypeError, "value has type NoneType", lambda: ours.flash_attention(q, q, None)),
        (ValueError, r"key has shape \[6, 2, 8\]", lambda: ours.flash_attention(q, q[0], q)),
        (ValueError, "qkv has shape", lambda: ours.flash_attn_qkvpacked(qkv[None, :, :2])),
        (ValueError, "dropout is 1.5", lambda: ours.flash_attention(q, q, q, 1.5)),
        (
            ValueError,
            "fixed_seed_offset is",
            lambda: ours.flash_attention(q, q, q, 0.5, fixed_seed_offset=starts),
        ),
        (ValueError, "rng_name is 'absent'", lambda: ours.flash_attention(q, q, q, 0.5, rng_name="absent")),
        (
            ValueError,
            "varlen_padded=True",
            lambda: ours.flash_attn_varlen_qkvpacked(qkv, starts, starts, 4, 4, 1.0),
        ),
        (ValueError, "with causal=False it must be", lambda: ours.flashmask_attention(q, q, q, indices)),
        (ValueError, "both given", lambda: ours.flashmask_attention(q, q, q, indices, window_size=2)),
        (TypeError, "window_size is 2.5", lambda: ours.flashmask_attention(q, q, q, window_size=2.5)),
        (
            ValueError,
            "block_mask has shape",
            lambda: ours.flashmask_attention(q, q, q, window_size=2, block_mask=indices),
        ),
        (
            ValueError,
            r"block_mask has shape \[1, 0",
            lambda: ours.flashmask_attention(q, q, q, window_size=2, block_mask=indices[:, :0, :1]),
        ),
        (TypeError, "attn_mask has dtype", lambda: ours.scaled_dot_product_attention(q, q, q, indices)),
        (
            ValueError,
            "enable_gqa=False",
            lambda: ours.scaled_dot_product_attention(q, q[:, :, :1], q, enable_gqa=False),
        ),
    ]:
        with pytest.raises(error, match=message):
            call()
    monkeypatch.setenv(VERSION, "4")
    with pytest.raises(ValueError, match=f"{VERSION} is 4"):
        ours.flash_attention(q, q, q)


@cpu_only
def test_torch_autocast(backend):
    inputs = backend.case((2, 7), (2, 9)).inputs
    with torch.autocast("cpu", BF16):
        out, _ = ours.flash_attention(*inputs)
    assert torch.equal(out, foveal.attention(*(x.to(BF16) for x in inputs)))


@pytest.fixture
def theirs(paddle):
    functions = vars(paddle.nn.functional) | vars(paddle.nn.functional.flash_attention)
    return types.SimpleNamespace(**functions)


@both_sides
def test_a_result_that_is_dropped_is_freed(backend, side):
    q = side.tensor(normal(1, 5, 2, 8), learned=True)
    call = _entries.dense({"q": q, "k": q, "v": q}, _call.Dropout(0.0, False), causal=False)
    passes = weakref.ref(call._passes)
    del call
    assert passes() is None


@paddle_only
def test_against_paddles_own_attention(backend, side, theirs):
    case, mask = backend.case((2, 13), (2, 17), (2, 2)), side.tensor(normal(2, 1, 13, 17))
    qkv = side.tensor(normal(2, 13, 3, 2, 8))
    for attend in [
        lambda module, *qkv: module.flash_attention(*qkv, causal=True)[0],
        lambda module, *qkv: module.scaled_dot_product_attention(*qkv, mask, scale=0.4),
        lambda module, q, k, v: module.scaled_dot_product_attention(q, k[:, :, :1], v[:, :, :1], mask > -1),
    ]:
        results = [both_passes(side, case, functools.partial(attend, module)) for module in (ours, theirs)]
        torch.testing.assert_close(*results)
    torch.testing.assert_close(
        *(side.to_torch(module.flash_attn_qkvpacked(qkv)[0]) for module in (ours, theirs))
    )


@pytest.mark.parametrize("name", sorted(set(ours.__all__) - {"kernels"}))
def test_the_signatures_are_paddles(theirs, name):
    def parameters(module):
        return [
            (x.name, x.kind, x.default) for x in inspect.signature(getattr(module, name)).parameters.values()
        ]

    assert parameters(ours) == parameters(theirs)


WITHOUT_TORCH = """
import sys

sys.modules["torch"] = None
import foveal.compat
import paddle

foveal.compat.install("paddle")
from paddle.nn.functional.flash_attention import flash_attention, flash_attn_unpadded

assert flash_attn_unpadded is foveal.compat.paddle.flash_attn_unpadded
q = paddle.randn([1, 9, 2, 8])
q.stop_gradient = False
out = paddle.nn.functional.flashmask_attention(q, q, q, paddle.full([1, 1, 9, 1], 9, "int32"), causal=True)
out.sum().backward()
assert q.grad.abs().sum() > 0
assert paddle.allclose(out, flash_attention(q, q, q, causal=True)[0])
assert flash_attention(q, q, q, 0.5, return_softmax=True)[1].min() < 0
"""


@pytest.mark.slow
def test_install_and_paddle_need_no_torch(paddle):
    result = subprocess.run(
        [sys.executable, "-c", WITHOUT_TORCH], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
