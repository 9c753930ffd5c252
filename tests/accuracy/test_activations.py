"""Accuracy on the queries, keys and values of a pretrained model. Run with -s to see the errors."""

import pytest
import torch

from support.accuracy import Expected
from support.activations import load_activations
from support.backends import BF16, CPU, FP16, GPU, on
from support.cases import GRADIENTS, Case, run

pytestmark = pytest.mark.slow


def product(a, b):
    """a @ b, summed in fp32 and rounded once. PyTorch's own does that too, but slowly on most CPUs."""
    return a @ b if a.is_cuda else (a.float() @ b.float()).to(a.dtype)


def plain_pytorch(case):
    inputs = [tensor.detach().requires_grad_() for tensor in case.inputs]
    q, k, v = (tensor.transpose(1, 2) for tensor in inputs)
    scores = product(q, k.mT) * q.shape[-1] ** -0.5
    later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    out = product(scores.masked_fill(later, -torch.inf).softmax(-1), v).transpose(1, 2)
    return {"out": out} | dict(zip(GRADIENTS, torch.autograd.grad(out, inputs, case.grad_out), strict=True))


@on(*(backend.but(dtype=dtype, head_size=64) for backend in (CPU, GPU) for dtype in (FP16, BF16)))
@pytest.mark.parametrize("rank", range(3), ids=["largest-logits", "second-largest-logits", "smallest-logits"])
def test_gpt2(backend, rank, record_property):
    layer = load_activations()[rank]
    tensors = [layer[name].to(backend.device, backend.dtype) for name in ("q", "k", "v", "grad_out")]
    case = Case(*tensors, None, {"causal": True, "deterministic": False})
    expected, ours = Expected(case), run(case)

    errors = {
        name: (expected.largest_error(name, ours[name]), expected.largest_error(name, tensor))
        for name, tensor in plain_pytorch(case).items()
    }
    figures = ", ".join(f"{name} {error:.2e} / {plain:.2e}" for name, (error, plain) in errors.items())
    report = f"{backend}, layer {layer['index']}, logits up to {layer['largest_logit']:.0f}: {figures}"
    print(f"\nlargest error of foveal / plain PyTorch: {report}")
    record_property("errors", report)
    expected.check(ours)
