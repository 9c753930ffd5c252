"""Autograd, autocast and activation checkpointing."""

import functools
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import foveal
from support.accuracy import Expected, assert_identical
from support.backends import BF16, FP16, FP32, each_backward
from support.cases import GRADIENTS, differentiate, repeatable, run


def leaves(case):
    return [tensor.detach().requires_grad_() for tensor in case.inputs]


@pytest.mark.parametrize("index", range(3), ids=GRADIENTS)
def test_only_one_input_needs_a_gradient(backend, index):
    case = backend.case((2, 70), (2, 90), heads=(4, 2))
    inputs = [tensor.detach().requires_grad_(at == index) for at, tensor in enumerate(case.inputs)]
    foveal.attention(*inputs).backward(case.grad_out)
    Expected(case).check({GRADIENTS[index]: inputs[index].grad})


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(backend, mode):
    case = backend.case((2, 70), (2, 90), causal=True)
    inputs = leaves(case)
    with mode():
        out, lse = foveal.attention(*inputs, causal=True, return_lse=True)
    assert not out.requires_grad
    assert not lse.requires_grad
    assert_identical({"out": out, "lse": lse}, run(case))


@each_backward
def test_backward_twice_through_a_retained_graph(backend):
    case = backend.packed([140, 9], [70, 200], causal=True)
    inputs = leaves(case)
    out = foveal.attention(*inputs, **case.options)
    expected = Expected(case)
    for _ in range(2):
        grads = torch.autograd.grad(out, inputs, case.grad_out, retain_graph=True)
        expected.check(dict(zip(GRADIENTS, grads, strict=True)))


@each_backward
def test_each_backward_belongs_to_its_own_forward(backend):
    cases = [backend.packed([140, 9 + seed], [70, 200], causal=bool(seed), seed=seed) for seed in range(2)]
    inputs = [leaves(case) for case in cases]
    outs = [foveal.attention(*tensors, **case.options) for case, tensors in zip(cases, inputs, strict=True)]
    torch.autograd.backward(outs, [case.grad_out for case in cases])
    for case, tensors in zip(cases, inputs, strict=True):
        Expected(case).check({name: tensor.grad for name, tensor in zip(GRADIENTS, tensors, strict=True)})


@pytest.mark.parametrize("changed", ["k", "out", "seqlens_k", "align"])
def test_changing_a_saved_tensor_before_the_backward_is_an_error(backend, changed):
    case = backend.case((2, 20), (2, 30), seqlens_k=[30, 9], align=[0, 1], causal=True)
    out = foveal.attention(case.q.requires_grad_(), case.k, case.v, **case.options)
    ({"k": case.k, "out": out} | case.options)[changed].sub_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward(case.grad_out)


def test_what_is_saved_is_linear_in_the_length(backend):
    case = backend.case((1, 1000), (1, 1000), heads=(1, 1))
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: sizes.append(tensor.numel()), lambda _: None
    ):
        foveal.attention(*leaves(case))
    assert max(sizes) == case.q.numel()
    # q, k, v, the output and its residual, and two numbers for each query
    assert sum(sizes) <= 5 * case.q.numel() + 2 * 1000


def test_results_are_freed_without_the_cycle_collector(backend):
    out, lse = foveal.attention(*leaves(backend.case((1, 9), (1, 9))), return_lse=True)
    references = [weakref.ref(out), weakref.ref(lse)]
    del out, lse
    assert [reference() for reference in references] == [None, None]


def test_a_second_derivative_is_refused(backend):
    case = backend.case((1, 9), (1, 9))
    q, k, v = leaves(case)
    (grad_q,) = torch.autograd.grad(foveal.attention(q, k, v), q, case.grad_out, create_graph=True)
    Expected(case).check({"dq": grad_q})
    with pytest.raises(NotImplementedError, match="double backward"):
        grad_q.sum().backward()


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_autocast_narrows_the_inputs(backend, dtype):
    case = backend.but(dtype=dtype).case((2, 70), (2, 90), causal=True, lse_gradient=True)

    def attend(*inputs, **options):
        with torch.autocast(backend.device.type, dtype):
            return foveal.attention(*inputs, **options)

    # Rotary embeddings often leave q and k in fp32 and v narrow.
    results = differentiate(case.but(q=case.q.float(), k=case.k.float()), attend)
    assert [tensor.dtype for tensor in results.values()] == [dtype, FP32, FP32, FP32, dtype]
    Expected(case).check(results)


def test_autocast_respects_out_dtype(backend):
    case = backend.but(dtype=BF16).case((2, 70), (2, 90), out_dtype=FP32, deterministic=True)
    with torch.autocast(backend.device.type, BF16):
        results = differentiate(case)
    assert results["out"].dtype == FP32
    assert_identical(results, run(case))


@each_backward
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(backend, reentrant):
    case = backend.packed([140, 9], [70, 200], heads=(4, 2), causal=True, lse_gradient=True)
    inputs = leaves(case)
    attend = functools.partial(foveal.attention, return_lse=True, **case.options)
    out, lse = checkpoint(attend, *inputs, use_reentrant=reentrant)
    torch.autograd.backward((out, lse), (case.grad_out, case.grad_lse))
    results = {"out": out, "lse": lse} | {name: x.grad for name, x in zip(GRADIENTS, inputs, strict=True)}
    Expected(case).check(results)
    assert_identical(results, run(case), repeatable(case))
