"""A call behaves alike whether it goes straight to the extension module or through an operator."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import foveal
from foveal import _native
from foveal.compat.xformers.ops import memory_efficient_attention
from support.appending import appending
from support.backends import CPU
from support.caches import FP8

Q, K, V = CPU.case((2, 6), (2, 6)).inputs
BIAS = torch.randn(2, 2, 6, 6, generator=torch.Generator().manual_seed(0))

# Each takes a tensor like Q, and some take a scale.
CALLS = {
    "attention": lambda x, scale=0.5: foveal.attention(x, K, V, scale=scale),
    "evoformer": lambda x, scale=0.5: foveal.evoformer_attention(x, K, V, [BIAS], scale=scale),
    "softmax": lambda x, scale=0.5: foveal.scaled_masked_softmax(x, None, scale),
    "merge": lambda x, scale=0.5: foveal.merge([x, V], [BIAS[..., 0], BIAS[..., 1]])[0],
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def through_operators():
    return FlopCounterMode(display=False)


def gradient(call, forward=contextlib.nullcontext, backward=contextlib.nullcontext):
    x = Q.clone().requires_grad_()
    with forward():
        out = call(x)
    with backward():
        out.backward(V)
    return x.grad


@pytest.fixture
def compiled():
    yield lambda function, **options: torch.compile(function, backend="aot_eager", **options)
    torch.compiler.reset()


@pytest.mark.parametrize("intercepted", ["forward", "backward"])
def test_checkpointing_may_repeat_a_call_on_the_other_path(intercepted):
    options = {"alibi_slopes": torch.tensor([0.5, 0.25]), "sinks": torch.tensor([2.0, -1.0]), "bias": BIAS}
    options |= {"align": CPU.indices([1, 2]), "seqlens_k": CPU.indices([5, 4]), "mask": BIAS > -1}

    def attend(x):
        return foveal.attention(x, K, V, causal=True, **options)

    def checkpointed(x):
        return checkpoint(attend, x, use_reentrant=False)

    assert torch.equal(gradient(checkpointed, **{intercepted: through_operators}), gradient(attend))


@each_call
def test_a_gradient_of_zeros_that_has_no_memory(call):
    assert not gradient(lambda x: call(x).sgn()).any()


def test_any_tensor_may_be_a_wrapper():
    out = foveal.attention(Q, K, V, bias=TwoTensor(BIAS, -BIAS))
    assert torch.equal(out.b, foveal.attention(Q, K, V, bias=-BIAS))
    out = foveal.evoformer_attention(Q, K, V, [TwoTensor(BIAS, -BIAS)])
    assert torch.equal(out.b, foveal.evoformer_attention(Q, K, V, [-BIAS]))


@pytest.mark.parametrize("path", [contextlib.nullcontext, through_operators], ids=["direct", "operator"])
def test_numpy_numbers(path):
    def attend(real, integer):
        state = integer(3), integer(4)
        options = {"window": (integer(2), None), "align": integer(1), "rng_state": state}
        return foveal.attention(Q, K, V, scale=real(0.5), dropout_p=real(0.25), **options)

    with path():
        assert torch.equal(attend(np.float32, np.int64), attend(float, int))


def test_constants_may_be_parameters_while_no_gradient_is_recorded():
    slopes = torch.nn.Parameter(torch.tensor([0.5, 0.25]))
    first, second = (appending(CPU, [3, 0], 2, cache_dtype=FP8) for _ in range(2))
    with torch.no_grad():
        out = foveal.attention(Q, K, V, alibi_slopes=slopes)
        first.but(k_scale=slopes).run()
    assert torch.equal(out, foveal.attention(Q, K, V, alibi_slopes=slopes.detach()))
    second.but(k_scale=slopes.detach()).run()
    assert torch.equal(first.k_cache.float(), second.k_cache.float())


@pytest.mark.slow
@each_call
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_call_takes_a_numpy_scale(compiled, call, fullgraph):
    scale = 1 / np.sqrt(8)
    assert torch.equal(compiled(lambda x: call(x, scale), fullgraph=fullgraph)(Q), call(Q, float(scale)))


@pytest.mark.slow
def test_a_compiled_call_takes_numpy_integers(compiled):
    left = np.int64(2)
    attend = compiled(lambda x: foveal.attention(x, K, V, window=(left, 0)), fullgraph=True)
    assert torch.equal(attend(Q), foveal.attention(Q, K, V, window=(2, 0)))


@pytest.mark.slow
@each_call
@pytest.mark.parametrize("kind", ["disabled", "checkpointed"])
def test_a_compiled_step_differentiates_a_call_that_ran_eagerly(compiled, call, kind):
    def broken(x):
        torch._dynamo.graph_break()
        return call(x)

    eager = torch.compiler.disable(call)

    def step(x):
        (eager(x) if kind == "disabled" else checkpoint(broken, x, use_reentrant=False)).backward(V)

    x = Q.clone().requires_grad_()
    compiled(step)(x)
    assert torch.equal(x.grad, gradient(call))


@pytest.mark.slow
def test_a_compiled_call_keeps_its_errors(compiled):
    with pytest.raises(TypeError, match="window is 3"):
        compiled(lambda x: foveal.attention(x, K, V, window=3))(Q)
    with pytest.raises(ValueError, match="k has shape"):
        compiled(lambda x: foveal.evoformer_attention(x, K[0], V))(Q)


def under_autocast(bias):
    with torch.autocast("cpu", torch.bfloat16):
        return foveal.attention(Q, K, V, bias=bias)


# Each call drops the axis along which its tensor is only expanded.
each_expansion = pytest.mark.parametrize(
    ("call", "tensor", "axis"),
    [
        (lambda bias: foveal.evoformer_attention(Q, K, V, [bias]), BIAS, 1),
        (under_autocast, BIAS.half(), 1),
        (lambda kv: memory_efficient_attention(Q[:, :, None], kv, kv), K[:, :, None], 3),
    ],
    ids=["evoformer", "autocast", "xformers"],
)


@pytest.mark.slow
@each_expansion
def test_a_compiled_call_writes_out_no_expanded_axis(compiled, call, tensor, axis):
    expanded = tensor.narrow(axis, 0, 1).expand_as(tensor)
    with mock.patch.object(_native, "forward", wraps=_native.forward) as spy:
        call(expanded)
        compiled(call, fullgraph=True)(expanded)
    eager, traced = (
        [(x.shape, x.stride()) for x in (tensors[1], options.get("bias")) if x is not None]
        for (tensors, options, *_), _ in spy.call_args_list
    )
    assert traced == eager


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace")
def test_a_traced_call_takes_options_from_shapes():
    def attend(x):
        rows = x.shape[1]
        return foveal.attention(x, K, V, scale=x.shape[3] ** -0.5, window=(rows // 2, 0), causal=rows > 1)

    torch.testing.assert_close(torch.jit.trace(attend, Q)(-Q), attend(-Q))


@pytest.mark.slow
@each_expansion
def test_an_exported_program_does_not_keep_its_examples_strides(call, tensor, axis):
    class Module(torch.nn.Module):
        def forward(self, x):
            return call(x)

    program = torch.export.export(Module(), (tensor.narrow(axis, 0, 1).expand_as(tensor),)).module()
    assert torch.equal(program(tensor), call(tensor))


@each_expansion
@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_does_not_keep_its_examples_strides(call, tensor, axis, pre_dispatch):
    graph = make_fx(call, pre_dispatch=pre_dispatch)(tensor.narrow(axis, 0, 1).expand_as(tensor))
    assert torch.equal(graph(tensor), call(tensor))
