"""foveal.use_backend and foveal.explain."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.utils.checkpoint import checkpoint

import foveal
from support.accuracy import Expected
from support.backends import CPU, GPU, gpu_only
from support.cases import check
from support.strides import ODD, STRIDES, USUAL


def the_other(backend):
    return "cpu" if backend.is_gpu else "sm90"


def copies(text):
    return [line for line in text.splitlines() if re.search(r"\bcop(y|ies|ied)\b", line)]


@pytest.mark.parametrize(
    "default", [CPU, pytest.param(GPU.but(name="sm90"), marks=pytest.mark.gpu)], ids=["cpu", "sm90"]
)
def test_the_device_chooses_by_default(default):
    case = default.case((1, 20), (1, 30))
    assert f"back end: {default.name}" in foveal.explain(*case.inputs)
    check(case)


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
