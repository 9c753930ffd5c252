"""Any strides give the result of contiguous tensors, and inputs are never written."""

import pytest
import torch

import foveal
from support.accuracy import Expected, assert_identical
from support.backends import BF16, CPU, FP16, GPU, GPU_TILINGS, each_backward, each_dtype, on
from support.cases import GRADIENTS, check, check_same, repeatable, run
from support.strides import STRIDES, restride

TENSORS = ("q", "k", "v", "grad_out")

each_stride = pytest.mark.parametrize("strides", STRIDES)


def rearranged(case, strides, names=TENSORS):
    return case.but(**{name: STRIDES[strides](getattr(case, name)) for name in names})


@on(CPU, CPU.but(dtype=BF16, deterministic=True), GPU, GPU_TILINGS[4], GPU.but(dtype=BF16, head_size=20))
@each_stride
@pytest.mark.one_gpu_case_in(2)
def test_all_tensors_strided(backend, strides):
    for case in (
        backend.case((2, 140), (2, 200), heads=(4, 2), causal=True),
        backend.packed([140, 0, 31], [70, 9, 200], heads=(4, 2)),
    ):
        check_same(case, rearranged(case, strides))


@pytest.mark.parametrize("name", TENSORS)
@pytest.mark.parametrize("strides", ["heads-first", "every-second-row", "misaligned", "channels-first"])
@pytest.mark.one_gpu_case_in(2)
def test_one_tensor_strided(backend, name, strides):
    case = backend.case((2, 140), (2, 200), heads=(4, 2), seqlens_k=[200, 77])
    check_same(case, rearranged(case, strides, [name]))


@each_dtype
def test_slices_of_one_fused_projection(backend):
    case = backend.case((2, 150), (2, 150), heads=(4, 2), causal=True)
    q, k, v = torch.cat(case.inputs, dim=2).split([4, 2, 2], dim=2)
    check_same(case, case.but(q=q, k=k, v=v))


def test_one_tensor_as_q_k_and_v(backend):
    case = backend.case((2, 150), (2, 150), scale=0.02)
    check(case.but(k=case.q, v=case.q))


@each_backward
@pytest.mark.parametrize("axis", range(4), ids=["batch", "rows", "heads", "channels"])
@pytest.mark.parametrize("names", [("k", "v"), ("q",), ("grad_out",)], ids="-".join)
@pytest.mark.one_gpu_case_in(2)
def test_expanded_tensors(backend, names, axis):
    case = backend.case((2, 289), (2, 289), heads=(3, 3), causal=True)
    expanded = {name: getattr(case, name).narrow(axis, 0, 1).expand(case.q.shape) for name in names}
    check_same(case.but(**{name: view.contiguous() for name, view in expanded.items()}), case.but(**expanded))


@each_backward
def test_gradient_of_a_plain_sum(backend):
    """Autograd hands over gradients whose strides are all 0."""
    case = backend.case((2, 140), (2, 200), causal=True, lse_gradient=True)
    inputs = [tensor.detach().requires_grad_() for tensor in case.inputs]
    out, lse = foveal.attention(*inputs, return_lse=True, **case.options)
    grads = torch.autograd.grad(out.sum() + lse.sum(), inputs)
    ones = case.but(grad_out=torch.ones_like(case.grad_out), grad_lse=torch.ones_like(case.grad_lse))
    Expected(ones).check(dict(zip(GRADIENTS, grads, strict=True)))


@each_backward
def test_strided_lse_gradient(backend):
    case = backend.case((2, 140), (2, 200), heads=(3, 3), lse_gradient=True)
    check_same(case, case.but(grad_lse=restride(case.grad_lse, order=[2, 0, 1], steps={-2: 3}, offset=1)))


def test_rows_that_overlap_in_memory(backend):
    case = backend.case((1, 140), (1, 200), heads=(1, 1))
    sliding = case.k.as_strided(case.k.shape, (0, 8, 0, 1))
    check_same(case.but(k=sliding.contiguous()), case.but(k=sliding))


def test_strides_of_axes_of_size_one_mean_nothing(backend):
    case = backend.case((1, 1), (1, 200), heads=(1, 1))
    q = case.q.as_strided(case.q.shape, (7, 3, 5, 1))
    k = case.k.as_strided(case.k.shape, (1, backend.head_size, 2**40 + 1, 1))
    check_same(case, case.but(q=q, k=k))


def test_same_shapes_with_other_strides_and_then_another_dtype(backend):
    """Whatever is remembered from one call to the next must be keyed by all that matters."""
    for dtype in (FP16, BF16):
        case = backend.but(dtype=dtype).case((2, 140), (2, 140), heads=(2, 2))
        for twin in (case, rearranged(case, "heads-first"), rearranged(case, "odd-pitch"), case):
            check(twin)


@each_backward
@pytest.mark.parametrize("strides", ["slice-of-rows", "misaligned"])
def test_inputs_are_never_written(backend, strides):
    case = backend.case((2, 140), (2, 200), seqlens_q=[140, 9], seqlens_k=[77, 200], lse_gradient=True)
    case = rearranged(case, strides)
    given = {name: getattr(case, name) for name in (*TENSORS, "grad_lse")}
    given |= {name: case.options[name] for name in ("seqlens_q", "seqlens_k")}
    copies = {name: tensor.clone() for name, tensor in given.items()}
    first = run(case)
    assert [name for name in given if not torch.equal(given[name], copies[name])] == []
    assert_identical(first, run(case), repeatable(case))
