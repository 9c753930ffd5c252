"""An option is applied or refused, and a refusal names the argument, what it was and what would do."""

import re

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import foveal
from foveal.masks import ColumnMask
from support.backends import FP32, GPU, cpu_only, gpu_only, on
from support.caches import E5M2, FP8


def zeros(*shape, dtype=None):
    """Stands for a tensor on q's device, by default in q's dtype."""
    return lambda q: q.new_zeros(shape, dtype=dtype)


def indices(*shape):
    return zeros(*shape, dtype=torch.int32)


def flags(*shape):
    return zeros(*shape, dtype=torch.bool)


def columns(*shape):
    return lambda q: ColumnMask(indices(*shape)(q))


def biases(*shapes):
    return lambda q: [q.new_zeros(shape) for shape in shapes]


FP8_CACHE = {"q": zeros(2, 5, 4, 8, dtype=torch.float16)} | dict.fromkeys("kv", zeros(2, 7, 2, 8, dtype=FP8))

# Changes to a good call with q [2,5,4,8] and k, v [2,7,2,8], and words that the message must hold.
WRONG_VALUES = {
    "q-rank-2": ({"q": zeros(5, 8)}, ["q", "[5, 8]", "H, D]"]),
    "q-rank-3": ({"q": zeros(5, 4, 8)}, ["q", "[5, 4, 8]", "cu_seqlens_q"]),
    "k-rank-5": ({"k": zeros(1, 2, 7, 2, 8)}, ["k", "[1, 2, 7, 2, 8]", "4 axes"]),
    "batch": ({"k": zeros(3, 7, 2, 8)}, ["k", "[3, 7, 2, 8]", "[2, 7, 2, 8]"]),
    "batch-of-one": ({"k": zeros(1, 7, 2, 8), "v": zeros(1, 7, 2, 8)}, ["k", "[1, 7, 2, 8]", "[2, 7, 2, 8]"]),
    "empty-but-inconsistent": ({"q": zeros(0, 5, 4, 8)}, ["k", "[2, 7, 2, 8]", "[0, 7, 2, 8]"]),
    "no-keys-but-values": ({"k": zeros(2, 0, 2, 8)}, ["v", "[2, 7, 2, 8]", "[2, 0, 2, 8]"]),
    "value-rows": ({"v": zeros(2, 6, 2, 8)}, ["v", "[2, 6, 2, 8]", "[2, 7, 2, 8]"]),
    "value-heads": ({"v": zeros(2, 7, 4, 8)}, ["v", "[2, 7, 4, 8]", "[2, 7, 2, 8]"]),
    "head-sizes-differ": ({"k": zeros(2, 7, 2, 16)}, ["k", "[2, 7, 2, 16]", "[2, 7, 2, 8]"]),
    "heads-do-not-divide": ({"q": zeros(2, 5, 3, 8)}, ["q", "3 heads", "multiple", "2 heads"]),
    "no-key-heads": ({"k": zeros(2, 7, 0, 8), "v": zeros(2, 7, 0, 8)}, ["q", "4 heads", "0 heads"]),
    "head-size-577": ({"q": zeros(2, 5, 4, 577), "k": zeros(2, 7, 2, 577)}, ["q", "577", "576"]),
    "head-size-0": ({"q": zeros(2, 5, 4, 0), "k": zeros(2, 7, 2, 0)}, ["q", "head size", "1 to 576"]),
    "value-size-584": ({"v": zeros(2, 7, 2, 584)}, ["v", "584", "576"]),
    "k-on-meta": ({"k": lambda q: q.new_zeros(2, 7, 2, 8, device="meta")}, ["k", "meta"]),
    "scale-nan": ({"scale": float("nan")}, ["scale", "nan", "finite"]),
    "scale-beyond-fp32": ({"scale": 1e39}, ["scale", "finite"]),
    "window-negative-left": ({"window": (-1, 0)}, ["window", "-1", "at least 0"]),
    "window-negative-right": ({"window": (None, -1), "causal": True}, ["window", "-1", "at least 0"]),
    "window-triple": ({"window": (1, 2, 3)}, ["window", "(1, 2, 3)", "(left, right)"]),
    "align-unknown": ({"align": "left"}, ["align", "left", "bottom_right", "top_left"]),
    "align-length": ({"align": indices(3)}, ["align", "[3]", "[2]"]),
    "negative-hint": ({"max_seqlen_k": -1}, ["max_seqlen_k", "-1", "at least 0"]),
    "table-rank": ({"page_table": indices(2)}, ["page_table", "[2]", "[B, pages]"]),
    "table-batch": ({"page_table": indices(3, 1)}, ["page_table", "[3, 1]", "[2, 1]"]),
    "table-and-packed-keys": (
        {"page_table": indices(2, 1), "cu_seqlens_k": indices(3)},
        ["page_table", "cu_seqlens_k"],
    ),
    "pool-rank": ({"page_table": indices(2, 1), "k": zeros(14, 2, 8)}, ["k", "[14, 2, 8]", "page_size"]),
    "pools-differ": (
        {"page_table": indices(2, 1), "v": zeros(3, 7, 2, 8)},
        ["v", "[3, 7, 2, 8]", "[2, 7, 2, 8]"],
    ),
    "empty-pages": (
        {"page_table": indices(2, 1)} | dict.fromkeys("kv", zeros(2, 0, 2, 8)),
        ["k", "page size", "0"],
    ),
    "table-outruns-mask": ({"page_table": indices(2, 2), "mask": flags(5, 7)}, ["mask", "7", "14"]),
    "scale-without-fp8": ({"k_scale": 0.5}, ["k_scale", "float8_e4m3"]),
    "scale-for-query-heads": (FP8_CACHE | {"v_scale": zeros(4, dtype=FP32)}, ["v_scale", "[4]", "[2, 2]"]),
    "seqlens-length": ({"seqlens_q": indices(3)}, ["seqlens_q", "[3]", "[2]"]),
    "seqlens-rank": ({"seqlens_k": indices(2, 1)}, ["seqlens_k", "[2, 1]", "[2]"]),
    "starts-scalar": ({"starts_k": indices()}, ["starts_k", "[]", "[2]"]),
    "packed-but-rank-4": ({"cu_seqlens_q": indices(3)}, ["q", "[2, 5, 4, 8]", "3 axes", "cu_seqlens_q"]),
    "no-boundaries": ({"q": zeros(5, 4, 8), "cu_seqlens_q": indices(0)}, ["cu_seqlens_q", "[0]", "B + 1"]),
    "boundary-count": (
        {"k": zeros(7, 2, 8), "v": zeros(7, 2, 8), "cu_seqlens_k": indices(2)},
        ["cu_seqlens_k", "[2]", "[3]"],
    ),
    "columns-keys": ({"column_mask": columns(1, 1, 6, 4)}, ["column_mask", "[1, 1, 6, 4]", "7"]),
    "columns-batch": ({"column_mask": columns(3, 1, 7, 4)}, ["column_mask", "[3, 1, 7, 4]", "2"]),
    "columns-heads": ({"column_mask": columns(1, 3, 7, 4)}, ["column_mask", "3", "4"]),
    "mask-shape": ({"mask": flags(7, 5)}, ["mask", "[7, 5]", "[2, 4, 5, 7]"]),
    "mask-by-batch": ({"mask": flags(2, 5, 7)}, ["mask", "[2, 5, 7]", "[2, 4, 5, 7]"]),
    "mask-rank-5": ({"mask": flags(1, 2, 4, 5, 7)}, ["mask", "[1, 2, 4, 5, 7]", "[2, 4, 5, 7]"]),
    "bias-key-heads": ({"bias": zeros(2, 2, 5, 7)}, ["bias", "[2, 2, 5, 7]", "[2, 4, 5, 7]"]),
    "bias-too-long": ({"bias": zeros(5, 8)}, ["bias", "[5, 8]", "[2, 4, 5, 7]"]),
    "second-bias": ({"bias": biases((7,), (6,))}, ["bias[1]", "[6]", "[2, 4, 5, 7]"]),
    "three-biases": ({"bias": biases((7,), (7,), (7,))}, ["bias", "3", "two"]),
    "bias-on-meta": ({"bias": lambda q: q.new_zeros(7, device="meta")}, ["bias", "meta"]),
    "indices-rank": (
        {"key_indices": zeros(2, 5, 3, dtype=torch.int32)},
        ["key_indices", "[2, 5, 3]", "Hk or 1"],
    ),
    "indices-query-heads": (
        {"key_indices": zeros(2, 5, 4, 3, dtype=torch.int32)},
        ["key_indices", "[2, 5, 4, 3]", "[2, 5, 2, 3]"],
    ),
    "softcap-zero": ({"softcap": 0.0}, ["softcap", "0", "positive"]),
    "softcap-negative": ({"softcap": -1.0}, ["softcap", "-1", "positive"]),
    "softcap-largest-float": ({"softcap": 3e38}, ["softcap", "3e+38", "1e+30"]),
    "softcap-far-above-the-scale": ({"softcap": 1e30, "scale": 1e-10}, ["scale / softcap"]),
    "softcap-infinite": ({"softcap": float("inf")}, ["softcap", "inf", "finite"]),
    "slopes-key-heads": ({"alibi_slopes": zeros(2, dtype=FP32)}, ["alibi_slopes", "[2]", "[4]"]),
    "slopes-batch": ({"alibi_slopes": zeros(3, 4, dtype=FP32)}, ["alibi_slopes", "[3, 4]", "[2, 4]"]),
    "slopes-learned": ({"alibi_slopes": lambda q: q.new_zeros(4).requires_grad_()}, ["alibi_slopes", "grad"]),
    "distance-unknown": (
        {"alibi_slopes": zeros(4), "alibi_distance": "log"},
        ["alibi_distance", "log", "linear", "sqrt"],
    ),
    "sinks-length": ({"sinks": zeros(2)}, ["sinks", "[2]", "[4]"]),
    "dropout-negative": ({"dropout_p": -0.1}, ["dropout_p", "-0.1", "0 to 1"]),
    "dropout-above-one": ({"dropout_p": 1.5}, ["dropout_p", "1.5", "0 to 1"]),
    "dropout-nan": ({"dropout_p": float("nan")}, ["dropout_p", "nan", "0 to 1"]),
    "state-length": (
        {"dropout_p": 0.1, "rng_state": zeros(3, dtype=torch.int64)},
        ["rng_state", "[3]", "[2]"],
    ),
}
WRONG_TYPES = {
    "q-list": ({"q": [1.0]}, ["q", "list", "Tensor"]),
    "v-none": ({"v": None}, ["v", "None", "Tensor"]),
    "k-sparse": ({"k": lambda q: q.new_zeros(2, 7, 2, 8).to_sparse()}, ["k", "sparse", "strided"]),
    "q-float64": ({"q": zeros(2, 5, 4, 8, dtype=torch.float64)}, ["q", "float64", "bfloat16"]),
    "q-int32": ({"q": indices(2, 5, 4, 8)}, ["q", "int32", "bfloat16"]),
    "v-other-dtype": ({"v": zeros(2, 7, 2, 8, dtype=torch.bfloat16)}, ["v", "bfloat16", "like q"]),
    "out-dtype-narrow": ({"out_dtype": torch.bfloat16}, ["out_dtype", "bfloat16", "float32"]),
    "out-dtype-text": ({"out_dtype": "float32"}, ["out_dtype", "'float32'", "torch.float32"]),
    "seqlens-float": ({"seqlens_k": zeros(2, dtype=FP32)}, ["seqlens_k", "float32", "int32", "int64"]),
    "seqlens-int16": ({"seqlens_q": zeros(2, dtype=torch.int16)}, ["seqlens_q", "int16", "int32", "int64"]),
    "seqlens-list": ({"seqlens_k": [7, 7]}, ["seqlens_k", "list", "Tensor"]),
    "scale-text": ({"scale": "1"}, ["scale"]),
    "scale-tensor": ({"scale": zeros()}, ["scale"]),
    "window-number": ({"window": 3}, ["window", "(left, right)"]),
    "window-float": ({"window": (1.5, 0)}, ["window", "int"]),
    "align-float": ({"align": 1.5}, ["align", "int"]),
    "causal-number": ({"causal": 1}, ["causal", "True or False"]),
    "hint-tensor": ({"max_seqlen_q": indices()}, ["max_seqlen_q", "tensor"]),
    "dropout-flag": ({"dropout_p": True}, ["dropout_p", "float"]),
    "causal-text": ({"causal": "no"}, ["causal"]),
    "hint-float": ({"max_seqlen_q": 5.5}, ["max_seqlen_q", "int"]),
    "columns-tensor": ({"column_mask": indices(1, 1, 7, 4)}, ["column_mask", "Tensor", "ColumnMask"]),
    "mask-float": ({"mask": zeros(5, 7, dtype=FP32)}, ["mask", "float32", "bool"]),
    "mask-bytes": ({"mask": zeros(5, 7, dtype=torch.uint8)}, ["mask", "uint8", "bool"]),
    "bias-bool": ({"bias": flags(5, 7)}, ["bias", "bool", "float32"]),
    "bias-other-dtype": ({"bias": zeros(5, 7, dtype=torch.bfloat16)}, ["bias", "bfloat16", "float32"]),
    "bias-number": ({"bias": 1.0}, ["bias", "float", "Tensor"]),
    "softcap-text": ({"softcap": "30"}, ["softcap"]),
    "slopes-integer": ({"alibi_slopes": indices(4)}, ["alibi_slopes", "int32", "float"]),
    "sinks-list": ({"sinks": [0.0] * 4}, ["sinks", "list", "Tensor"]),
    "dropout-text": ({"dropout_p": "0.1"}, ["dropout_p"]),
    "state-int32": ({"dropout_p": 0.1, "rng_state": indices(2)}, ["rng_state", "int32", "int64"]),
    "table-float": ({"page_table": zeros(2, 1, dtype=FP32)}, ["page_table", "float32", "int32", "int64"]),
    "fp8-keys-alone": (
        FP8_CACHE | {"v": zeros(2, 7, 2, 8, dtype=torch.float16)},
        ["v", "float16", "float8_e4m3"],
    ),
    "fp8-under-fp32": (FP8_CACHE | {"q": zeros(2, 5, 4, 8, dtype=FP32)}, ["q", "float32", "bfloat16"]),
    "e5m2-queries": (FP8_CACHE | {"q": zeros(2, 5, 4, 8, dtype=E5M2)}, ["q", "float8_e5m2", "bfloat16"]),
    "fp8-fnuz": (
        FP8_CACHE | dict.fromkeys("kv", zeros(2, 7, 2, 8, dtype=torch.float8_e4m3fnuz)),
        ["k", "float8_e4m3fnuz"],
    ),
    "cache-scale-text": (FP8_CACHE | {"k_scale": "1"}, ["k_scale", "'1'", "float"]),
    "indices-float": ({"key_indices": zeros(2, 5, 2, 3)}, ["key_indices", "int32"]),
    "max-text": ({"return_max": "no"}, ["return_max", "'no'"]),
    "invariant-text": ({"batch_invariant": "no"}, ["batch_invariant"]),
    "unknown-option": ({"is_causal": True}, ["is_causal"]),
}


def through_the_operator(**arguments):
    with FlopCounterMode(display=False):
        return foveal.attention(**arguments)


def assert_refused(backend, changes, error, words):
    q, k, v = backend.but(head_size=8).case((2, 5), (2, 7), heads=(4, 2)).inputs
    for call, needs_gradient in (
        (foveal.attention, False),
        (foveal.attention, True),
        (through_the_operator, True),
        (foveal.explain, False),
    ):
        arguments = {"q": q.requires_grad_(needs_gradient), "k": k, "v": v}
        arguments |= {name: value(q) if callable(value) else value for name, value in changes.items()}
        with pytest.raises(error) as refusal:
            call(**arguments)
        missing = [word for word in words if not re.search(rf"(?<!\w){re.escape(word)}", str(refusal.value))]
        assert missing == [], str(refusal.value)


@cpu_only
@pytest.mark.parametrize("name", WRONG_VALUES)
def test_wrong_values(backend, name):
    changes, words = WRONG_VALUES[name]
    assert_refused(backend, changes, ValueError, words)


@cpu_only
@pytest.mark.parametrize("name", WRONG_TYPES)
def test_wrong_types(backend, name):
    changes, words = WRONG_TYPES[name]
    assert_refused(backend, changes, TypeError, words)


@gpu_only
def test_a_gpu_refuses_the_same(backend):
    for error, faults in ((ValueError, WRONG_VALUES), (TypeError, WRONG_TYPES)):
        for changes, words in faults.values():
            assert_refused(backend, changes, error, words)


@on(GPU.but(name="sm90"))
def test_fp32_backward_on_a_gpu(backend):
    out = foveal.attention(*backend.but(dtype=FP32).case((2, 5), (2, 7)).with_leaves().inputs)
    with pytest.raises(TypeError, match=r"\bq\b.*float32.*bfloat16.*backward on the sm90"):
        out.sum().backward()


@gpu_only
@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("v", torch.zeros(2, 7, 2, 8, dtype=torch.float16)),
        ("seqlens_k", torch.tensor([7, 7])),
        ("column_mask", ColumnMask(torch.zeros(1, 1, 7, 4, dtype=torch.int32))),
        ("mask", torch.ones(7, dtype=torch.bool)),
        ("sinks", torch.zeros(4)),
    ],
    ids=["v", "seqlens_k", "column_mask", "mask", "sinks"],
)
def test_tensor_left_on_the_cpu(backend, name, tensor):
    assert_refused(backend, {name: tensor}, ValueError, [name, "cpu", "cuda:0"])
