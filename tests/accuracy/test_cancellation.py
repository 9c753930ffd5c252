"""16-bit gradients keep to the accuracy rule where dP and delta nearly cancel, in every kind of call."""

import functools

import pytest
import torch

import foveal
from foveal.compat import cuequivariance, deepspeed, flash_attn, sdpa
from foveal.compat.xformers import ops as xformers
from support import evoformer, ranks
from support.accuracy import Expected
from support.backends import BF16, CPU, FP16, GPU, GPU_TILINGS, cpu_only, on
from support.cases import check, differentiate
from support.drop_ins import check_drop_in
from support.features import D128, DROPOUT, FULL_BIAS, on_pairs, with_features, with_sinks
from support.hard_inputs import HARD_INPUTS, with_a_heavy_first_key, with_means

CPU_BF16, CPU_FP16 = (CPU.but(dtype=dtype, head_size=64) for dtype in (BF16, FP16))
each_input = pytest.mark.parametrize("harden", HARD_INPUTS.values(), ids=HARD_INPUTS)
in_bf16 = on(CPU_BF16, D128)


def heavy(backend):
    return with_a_heavy_first_key(backend.case((1, 256), (1, 256), causal=True))


@on(CPU_BF16, CPU_FP16, CPU_BF16.but(value_size=21), *GPU_TILINGS, GPU.but(head_size=20))
@each_input
def test_gradients(backend, harden):
    check(harden(backend.case((1, 256), (1, 2048))))
    check(harden(backend.case((2, 300), (2, 300), heads=(4, 2), causal=True, lse_gradient=True)))


@in_bf16
def test_a_few_queries(backend):
    """A GPU's decode kernel runs this forward."""
    check(with_a_heavy_first_key(backend.case((3, 4), (3, 3000), heads=(4, 2))))


@in_bf16
def test_packed_sequences(backend):
    check(with_means(backend.packed([200, 0, 77], [1500, 9, 900])).with_padding(torch.nan))


@on_pairs([FULL_BIAS, DROPOUT], cpu=[CPU_BF16], where=lambda backend: backend == D128)
def test_beside_other_features(backend, features):
    check(with_features(heavy(backend), features))


@on(CPU_BF16, CPU_FP16, GPU, D128)
@pytest.mark.parametrize("p", [0.013, 0.1, 0.25, 0.6])
def test_rows_of_one_key_with_dropout(backend, p):
    """The true dQ and dK are 0, and so are plain PyTorch's."""
    state = backend.indices([12, 34], torch.int64)
    check(backend.case((8, 200), (8, 1), dropout_p=p, rng_state=state))


@in_bf16
@each_input
def test_sinks(backend, harden):
    check(with_sinks(harden(backend.case((2, 200), (2, 500)))))


@on(CPU_FP16, GPU)
@pytest.mark.parametrize("sink", [16.0, 22.0])
def test_a_sink_that_takes_the_output_below_fp16s_range(backend, sink):
    case = backend.case((2, 100), (2, 100), sinks=torch.full((2,), sink, device=backend.device))
    results = differentiate(case.but(grad_out=case.grad_out * 1024))
    assert results["out"].abs().max() < torch.finfo(FP16).tiny
    exact = Expected(case.but(grad_out=case.grad_out * 1024)).targets["dsinks"].exact.flatten()
    torch.testing.assert_close(
        results["dsinks"].double(), exact, rtol=0, atol=5e-3 * exact.abs().max().item()
    )


@in_bf16
def test_without_the_residual_the_rule_would_fail(backend, monkeypatch):
    monkeypatch.setattr("foveal._attention._buffers.has_residual", lambda out: False)
    with pytest.raises(AssertionError, match="dq wrong"):
        check(heavy(backend))


@cpu_only
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_the_residual_takes_one_byte_an_element(backend, dtype):
    case = backend.but(dtype=dtype).case((2, 50), (2, 70)).with_leaves()
    out = foveal.attention(*case.inputs)
    stats = 2 * 4 * out[..., 0].numel()
    kept = sum(x.nbytes for x in out.grad_fn.saved_tensors) - sum(x.nbytes for x in (*case.inputs, out))
    assert kept - stats == out.numel()


@in_bf16
def test_compiled(backend):
    case = heavy(backend)
    Expected(case).check(differentiate(case, torch.compile(foveal.attention, backend="aot_eager")))


@on(CPU_BF16)
def test_a_program_that_was_exported_without_gradients(backend):
    class Attention(torch.nn.Module):
        def forward(self, q, k, v):
            return foveal.attention(q, k, v, causal=True)

    case = heavy(backend)
    check_drop_in(case, torch.export.export(Attention(), case.inputs).module())


@in_bf16
@pytest.mark.parametrize("strategy", ["ring", "all_to_all"])
@each_input
def test_context_parallelism(backend, strategy, harden):
    ranks.check(ranks.Threads(), 2, strategy, harden(backend.case((1, 512), (1, 512), causal=True)))


def heads_first(attend):
    return lambda *inputs: attend(*(x.transpose(-2, -3) for x in inputs)).transpose(-2, -3)


DROP_INS = {
    "flash-attn": functools.partial(flash_attn.flash_attn_func, causal=True),
    "flash-attn-packed": lambda *x: flash_attn.flash_attn_qkvpacked_func(torch.stack(x, 2), causal=True),
    "sdpa": heads_first(functools.partial(sdpa.scaled_dot_product_attention, is_causal=True)),
    "xformers": functools.partial(
        xformers.memory_efficient_attention, attn_bias=xformers.LowerTriangularMask()
    ),
}


@in_bf16
@pytest.mark.parametrize("name", DROP_INS)
def test_drop_ins(backend, name):
    check_drop_in(heavy(backend), DROP_INS[name])


def triangle_attention(q, k, v, biases, scale):
    return heads_first(lambda *x: cuequivariance.triangle_attention(*x, biases[0], scale=scale))(q, k, v)


@evoformer.on_variants(evoformer.USUAL, evoformer.BOTH_LEARNED, evoformer.DETERMINISTIC)
@each_input
def test_evoformer(backend, biases, harden):
    case = harden(evoformer.rows_case(backend, biases, leading=(1, 3), lengths=(300, 300)))
    case.biases[0][..., 0] = 0
    evoformer.check(case)
    evoformer.check(case, lambda q, k, v, biases, scale: deepspeed.DS4Sci_EvoformerAttention(q, k, v, biases))


@evoformer.on_variants(evoformer.PAIR_ALONE)
def test_triangle_attention(backend, biases):
    case = evoformer.rows_case(backend, biases, leading=(1, 3), lengths=(200, 200))
    evoformer.check(with_a_heavy_first_key(case), triangle_attention)
