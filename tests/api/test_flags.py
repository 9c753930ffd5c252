"""A flag is never read from the truth of some other value, such as "no"."""

import inspect

import numpy as np
import pytest
import torch

import foveal
from foveal.compat import cuequivariance, deepspeed, flash_attn, paddle, sdpa
from foveal.compat.xformers.ops import fmha

X = torch.randn(1, 6, 2, 8, generator=torch.Generator().manual_seed(0))
ROWS, STARTS, FIVE = X[0], torch.tensor([0, 6], dtype=torch.int32), X[None]
QKV, PACKED, INDICES = torch.stack([X] * 3, 2), (STARTS, STARTS, 6, 6), torch.full((1, 1, 6, 2), 6)

# Each function, with positional arguments that it accepts.
CALLS = {
    foveal.attention: (X, X, X),
    foveal.scaled_masked_softmax: (X,),
    flash_attn.flash_attn_func: (X, X, X),
    flash_attn.flash_attn_kvpacked_func: (X, QKV[:, :, 1:]),
    flash_attn.flash_attn_qkvpacked_func: (QKV,),
    flash_attn.flash_attn_varlen_func: (ROWS, ROWS, ROWS, *PACKED),
    flash_attn.flash_attn_varlen_kvpacked_func: (ROWS, QKV[0, :, 1:], *PACKED),
    flash_attn.flash_attn_varlen_qkvpacked_func: (QKV[0], STARTS, 6),
    flash_attn.flash_attn_with_kvcache: (X, X, X),
    sdpa.scaled_dot_product_attention: (X, X, X),
    cuequivariance.triangle_attention: (FIVE, FIVE, FIVE, torch.zeros(2, 2)),
    deepspeed.attention_bwd: (FIVE, FIVE, FIVE, FIVE, FIVE, torch.zeros(1, 2, 32), None, None),
    fmha.memory_efficient_attention: (X, X, X),
    fmha.memory_efficient_attention_forward: (X, X, X),
    fmha.memory_efficient_attention_partial: (X, X, X),
    fmha.merge_attentions: ([X], [torch.zeros(1, 2, 6)]),
    fmha.flash.FwOp.apply: (fmha.Inputs(X, X, X),),
    paddle.flash_attention: (X, X, X),
    paddle.flash_attn_qkvpacked: (QKV,),
    paddle.flash_attn_unpadded: (ROWS, ROWS, ROWS, *PACKED, 1.0),
    paddle.flash_attn_varlen_qkvpacked: (QKV[0], *PACKED, 1.0),
    paddle.scaled_dot_product_attention: (X, X, X),
    paddle.flashmask_attention: (X, X, X, INDICES),
    paddle.kernels.flash_attn: (X, X, X),
    paddle.kernels.flash_attn_varlen_qkvpacked: (QKV[0], STARTS, STARTS, None, None, 6, 6, 1.0),
}
FLAGS = [
    pytest.param(function, name, id=f"{function.__module__}.{function.__name__}-{name}")
    for function in CALLS
    for name, parameter in inspect.signature(function).parameters.items()
    if parameter.annotation in (bool, bool | None)
]


@pytest.mark.parametrize(("function", "name"), FLAGS)
def test_every_flag_refuses_text(function, name):
    with pytest.raises(TypeError, match=f"^{name} is 'no'; it must be True or False"):
        function(*CALLS[function], **{name: "no"})


@pytest.mark.parametrize("value", ["no", 0, 1, torch.tensor(True)], ids=repr)
def test_return_lse_takes_only_a_bool_on_every_path(value):
    for function, x in (foveal.attention, X), (foveal.attention, X.to("meta")), (foveal.explain, X):
        with pytest.raises(TypeError, match=r"return_lse is .*; it must be True or False"):
            function(x, x, x, return_lse=value)


def test_drop_ins_take_the_spellings_of_their_libraries():
    for meaning, spellings in {True: [1, np.True_, torch.tensor(True)], False: [0, np.False_, None]}.items():
        for value in spellings:
            out = flash_attn.flash_attn_func(X, X, X, causal=value)
            assert torch.equal(out, foveal.attention(X, X, X, causal=meaning))
    for value in 2, 0.1, (1, 0), torch.ones(2):
        with pytest.raises(TypeError, match="causal is"):
            flash_attn.flash_attn_func(X, X, X, causal=value)
