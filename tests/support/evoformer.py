"""Seeded calls of evoformer_attention, the variants of them that run on a GPU, and their judge.

Each distinct (dtype, head size rounded up to 16, deterministic, biases, whether N is 1) makes the GPU compile
anew, so GPU tests keep to the variants here. Lengths, strides and broadcasting over B and heads are free.
"""

import itertools
import math
from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch

import foveal
from foveal._operations import _evoformer
from support.accuracy import Expected
from support.backends import BF16, FP16, FP32, GPU_BACKEND, Backend
from support.cases import GRADIENTS, poisoned_allocations
from support.features import Bias

KEY, PAIR = Bias("1K"), Bias("QK")
FROZEN_KEY, FROZEN_PAIR = replace(KEY, frozen=True), replace(PAIR, frozen=True)
MASKED = -1e9

# The last of these letters name a call's leading axes in the patterns of its biases.
LEADING_AXES = "STBN"


@dataclass(frozen=True)
class Variant:
    biases: tuple[Bias, ...]
    dtype: torch.dtype = FP16
    head_size: int = 32
    deterministic: bool = False

    def on(self, name):
        return Backend(name, self.dtype, self.head_size, deterministic=self.deterministic)


BOTH_LEARNED = Variant((KEY, PAIR))
USUAL = Variant((FROZEN_KEY, PAIR), BF16)
DETERMINISTIC = Variant((KEY, PAIR), BF16, deterministic=True)
D16 = Variant((FROZEN_KEY, PAIR), head_size=16)
D48_FP32_PAIR_FIRST = Variant((replace(PAIR, fp32=True), replace(KEY, fp32=True)), BF16, 48)
D64 = Variant((KEY, PAIR), head_size=64)
D80 = Variant((KEY, PAIR), head_size=80)
NO_BIAS, KEY_ALONE, PAIR_ALONE = Variant(()), Variant((KEY,)), Variant((PAIR,))
KEY_LEARNED, NONE_LEARNED = Variant((KEY, FROZEN_PAIR)), Variant((FROZEN_KEY, FROZEN_PAIR))


def on_variants(*variants, backends=("cpu", GPU_BACKEND)):
    """Runs a test that takes `backend` and `biases` with each of these, on each back end."""
    parameters = [
        pytest.param(
            backend,
            variant.biases,
            id="-".join(map(str, (backend, *variant.biases))),
            marks=[pytest.mark.gpu] * backend.is_gpu,
        )
        for variant in variants
        for backend in map(variant.on, backends)
    ]
    return pytest.mark.parametrize(("backend", "biases"), parameters, indirect=["backend"])


def rows_case(backend, biases, leading=(2, 3), lengths=(70, 90), heads=2, patterns=None, seed=0, **options):
    """Standard normal, but that key biases mask a tenth of the keys.

    `patterns` gives each bias's shape, such as "B1HQK". None stands for the usual one of its kind.
    """
    queries, keys = lengths
    case = backend.case((*leading, queries), (*leading, keys), (heads, heads), seed=seed, **options)
    letters = LEADING_AXES[len(LEADING_AXES) - len(leading) :]
    sizes = {"1": 1, "H": heads, "Q": queries, "K": keys} | dict(zip(letters, leading, strict=True))
    generator = torch.Generator().manual_seed(1000 + seed)

    def values(bias, pattern):
        is_key = bias.axes == KEY.axes
        if pattern is None:
            pattern = f"{letters}11K" if is_key else f"{letters.replace('N', '1')}HQK"
        tensor = torch.randn([sizes[letter] for letter in pattern], generator=generator)
        if is_key:
            tensor.masked_fill_(torch.rand(tensor.shape, generator=generator) < 0.1, MASKED)
        return tensor.to(FP32 if bias.fp32 else backend.dtype).to(backend.device)

    return case.but(
        bias=tuple(map(values, biases, patterns or [None] * len(biases))),
        frozen=tuple(f"dbias{index}" for index, bias in enumerate(biases) if bias.frozen),
    )


def differentiate(case, attend=None):
    """Both passes through the public call, or through `attend` in its place."""
    case = case.with_leaves()
    leaves = dict(zip(GRADIENTS, case.inputs, strict=True)) | case.learned()
    out = (attend or foveal.evoformer_attention)(*case.inputs, case.biases, scale=case.options.get("scale"))
    grads = torch.autograd.grad(out, list(leaves.values()), case.grad_out)
    return {"out": out.detach()} | dict(zip(leaves, grads, strict=True))


def run(case, attend=None):
    """Poisoning turns PyTorch's deterministic switch on, which only a deterministic case may notice."""
    with poisoned_allocations():
        switch = case.options["deterministic"] and torch.are_deterministic_algorithms_enabled()
        with mock.patch("torch.are_deterministic_algorithms_enabled", lambda: switch):
            results = differentiate(case, attend)
    assert results["out"].is_contiguous()
    assert (results["out"].shape, results["out"].dtype) == (case.q.shape, case.q.dtype)
    return results


def check(case, attend=None):
    __tracebackhide__ = True
    results = run(case, attend)
    judge(case, results)
    return results


def explain(case):
    case = case.with_leaves()
    return _evoformer.explain(*case.inputs, case.biases)


def judge(case, results):
    """The accuracy rule. The reference has one batch axis, along which a bias varies or does not.

    So the gradient of a bias that is shared along only some leading axes is judged a slice at a time.
    """
    __tracebackhide__ = True
    leading = case.q.shape[:-3]
    case = case.with_biases(lambda bias: _with_rank(bias, case.q.ndim))
    results = {name: _with_rank(tensor, case.q.ndim) for name, tensor in results.items()}
    sliced = [name for name, bias in case.learned().items() if _is_partly_shared(bias, leading)]
    whole = {name: _one_batch_axis(tensor) for name, tensor in results.items() if name not in sliced}
    if whole:
        Expected(_flattened(case)).check(whole, f"flattened from {case}")
    for name in results.keys() & sliced:
        ranges = [range(size) if size > 1 else [slice(None)] for size in results[name].shape[:-3]]
        for index in itertools.product(*ranges):
            part = _flattened(_select(case, index))
            Expected(part).check({name: _one_batch_axis(results[name][index])}, f"at {index} of {case}")


def _with_rank(tensor, rank):
    return tensor[(None,) * (rank - tensor.ndim)]


def _is_partly_shared(bias, leading):
    return math.prod(bias.shape[:-3]) not in (1, math.prod(leading))


def _one_batch_axis(tensor):
    return tensor[None].flatten(0, -4)


def _with_rows(case, change):
    names = ("q", "k", "v", "grad_out") if case.has_backward else "qkv"
    return case.but(**{name: change(getattr(case, name)) for name in names})


def _select(case, index):
    leading = case.q.shape[:-3]

    def of_bias(bias):
        sizes = [full if isinstance(at, int) else -1 for at, full in zip(index, leading, strict=True)]
        return bias.expand(*sizes, -1, -1, -1)[index]

    return _with_rows(case, lambda tensor: tensor[index]).with_biases(of_bias)


def _flattened(case):
    leading = case.q.shape[:-3]

    def of_bias(bias):
        return _one_batch_axis(
            bias.expand(*leading, -1, -1, -1) if _is_partly_shared(bias, leading) else bias
        )

    return _with_rows(case, _one_batch_axis).with_biases(of_bias)
