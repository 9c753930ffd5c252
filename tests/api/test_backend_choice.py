"""foveal.use_backend and foveal.explain."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import foveal
from foveal import _native
from foveal._attention import _buffers
from foveal._runtime import _tensors
from support.accuracy import Expected
from support.backends import CPU, FP16, FP32, Backend, gpu_only
from support.cases import check
from support.strides import ODD, STRIDES, USUAL


def the_other(backend):
    return "cpu" if backend.is_gpu else "sm90"


def copies(text):
    return [line for line in text.splitlines() if re.search(r"\bcop(y|ies|ied)\b", line)]


ON_HOPPER = Backend("sm90", FP16, 64), Backend("sm80", FP32, 64), Backend("sm80", FP16, 264, 40)


@pytest.mark.parametrize(
    "default", [CPU, *(pytest.param(each, marks=pytest.mark.gpu) for each in ON_HOPPER)], ids=str
)
def test_the_device_and_the_call_choose_by_default(default):
    case = default.case((1, 20), (1, 30))
    expected = "sm80" if default.is_gpu and torch.cuda.get_device_capability() != (9, 0) else default.name
    assert f"back end: {expected}" in foveal.explain(*case.inputs)
    check(case)


@pytest.mark.parametrize(
    ("capability", "dtype", "sizes", "expected"),
    [
        (90, FP16, (256, 256), "sm90"),
        (90, FP32, (64, 64), "sm80"),
        (90, FP16, (576, 512), "sm90"),
        (90, FP16, (576, 576), "sm80"),
        (90, FP16, (264, 64), "sm80"),
        (90, FP16, (64, 264), "sm80"),
        *((capability, FP16, (64, 64), "sm80") for capability in (80, 86, 89, 100, 120)),
    ],
)
def test_both_passes_get_the_default_of_each_gpu(capability, dtype, sizes, expected):
    q, v = (torch.empty(1, 200, 2, size, dtype=dtype) for size in sizes)
    passes = _buffers.tensors_for_planning(q, q, v, None, False, True, {})
    for list_sources, tensors in zip(
        (_native.forward_sources, _native.backward_sources), passes, strict=True
    ):
        text = "".join(text for _, text in list_sources(tensors, {}, _tensors.to_capsule, capability))
        assert set(re.findall(r"kernels/families/(sm\d+)/", text)) == {expected}


def test_a_back_end_that_cannot_serve_refuses(backend):
    inputs = backend.case((1, 20), (1, 30)).inputs
    for call in (foveal.attention, foveal.explain):
        both_names = f"{the_other(backend)}.*{backend.name}"
        with pytest.raises(ValueError, match=both_names), foveal.use_backend(the_other(backend)):
            call(*inputs)
        # The exception has left the block, which restores the outer choice.
        call(*inputs)


def test_an_unknown_back_end_is_refused():
    with pytest.raises(ValueError, match=r"'tpu'.*cpu.*sm90"):
        foveal.use_backend("tpu")


def test_the_choice_belongs_to_one_thread(backend):
    case = backend.case((1, 20), (1, 30))
    with foveal.use_backend(the_other(backend)), ThreadPoolExecutor(1) as pool:
        out = pool.submit(foveal.attention, *case.inputs).result()
    Expected(case).check({"out": out})


@pytest.mark.parametrize("checkpointed", [False, True], ids=["plain", "checkpointed"])
def test_a_backward_uses_its_forwards_back_end(backend, checkpointed):
    case = backend.case((1, 20), (1, 30))
    inputs = case.q.requires_grad_(), case.k, case.v
    out = (
        checkpoint(foveal.attention, *inputs, use_reentrant=False)
        if checkpointed
        else foveal.attention(*inputs)
    )
    with foveal.use_backend(the_other(backend)):
        out.backward(case.grad_out)
    Expected(case).check({"dq": case.q.grad})


def test_explain_describes_both_passes_when_a_gradient_is_needed(backend):
    case = backend.packed([140, 9], [70, 200], heads=(4, 2), causal=True)
    forward = foveal.explain(*case.inputs, **case.options)
    both = foveal.explain(case.q.requires_grad_(), case.k, case.v, **case.options)
    for words in (backend.name, "149 packed queries", "Hq=4", "Hk=2", "tile"):
        assert words in forward
    assert "backward" not in forward
    assert "backward" in both


@gpu_only
@pytest.mark.parametrize("strides", USUAL)
def test_usual_layouts_are_read_in_place(backend, strides):
    inputs = backend.case((2, 140), (2, 200), heads=(4, 2)).inputs
    assert copies(foveal.explain(*(STRIDES[strides](tensor).requires_grad_() for tensor in inputs))) == []


@gpu_only
@pytest.mark.parametrize("strides", ODD)
@pytest.mark.parametrize("name", "qkv")
def test_explain_reports_a_copy(backend, name, strides):
    case = backend.case((2, 140), (2, 200), heads=(4, 2))
    lines = copies(foveal.explain(*case.but(**{name: STRIDES[strides](getattr(case, name))}).inputs))
    assert len(lines) == 1
    assert re.findall(r"\b[qkv]\b", lines[0]) == [name]
