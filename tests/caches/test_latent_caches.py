"""Latent attention: heads of 576 channels, whose first 512 are also the values."""

import pytest
import torch

import foveal
from support.accuracy import Expected, assert_identical
from support.appending import appending, by_slots, expected, rotary_tables
from support.backends import CPU, FP32, cpu_only, on
from support.caches import FP8, cached, paged, quantised
from support.cases import check, run
from support.hard_inputs import with_peaks
from support.key_indices import CPU_LATENT, GPU_LATENT, latent

each_latent_backend = on(CPU_LATENT, GPU_LATENT)


@each_latent_backend
@pytest.mark.parametrize("queries", [1, [40, 1]], ids=["decode", "mixed"])
def test_a_paged_cache(backend, queries):
    case = latent(paged(with_peaks(cached(backend, queries, [150, 41], (16, 1))), 64))
    assert_identical(check(case), run(case.but(v=case.v.clone())))


@each_latent_backend
def test_an_fp8_cache(backend):
    case = latent(quantised(paged(cached(backend, 1, [150, 41], (16, 1)))))
    check(case.but(v_scale=case.options["k_scale"]))


@on(CPU_LATENT.but(dtype=FP32), GPU_LATENT.but(name="sm80", dtype=FP32))
def test_the_latents_gradient_is_that_of_keys_and_values_together(backend):
    case = latent(backend.case((1, 40), (1, 70), (4, 1), causal=True))
    apart = run(case)
    Expected(case).check(apart)
    k = case.k.detach().requires_grad_()
    foveal.attention(case.q, k, k[..., :512], causal=True).backward(case.grad_out)
    torch.testing.assert_close(k.grad, apart["dk"] + torch.nn.functional.pad(apart["dv"], (0, 64)))


def check_latent_append(call, append=foveal.append_kv):
    """It is the usual call on channels that are rolled, so that the rotary ones come first."""
    width = 2 * call.rotary.cos.shape[1] if call.rotary else 0

    def rolled(x, shift):
        return None if x is None else x.float().roll(shift, -1).to(x.dtype)

    wanted = expected(
        call.but(**{name: rolled(getattr(call, name), width) for name in ("k_cache", "k", "q")})
    )
    q = call.but(v_cache=None, v=None).run(append)
    for name, found in ("k_cache", call.k_cache), ("q", q):
        assert found is wanted[name] is None or torch.equal(
            found.cpu().float(), rolled(wanted[name], -width).float()
        )


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("size", "pairs"), [(576, 32), (21, 3)])
def test_append_turns_the_last_channels(backend, size, pairs, interleaved):
    rotary = rotary_tables(backend, 48, pairs, interleaved)
    call = appending(backend.but(head_size=size), [0, 15], [19, 1], page_size=16, heads=(4, 1), rotary=rotary)
    check_latent_append(call)


def test_append_by_slots_into_fp8(backend):
    call = appending(backend, [0, 15], 3, page_size=16, cache_dtype=FP8)
    check_latent_append(by_slots(call).but(k_scale=0.02))


@cpu_only
def test_append_compiles_whole(backend):
    call = appending(backend, [0, 15], 3, rotary=rotary_tables(backend, 48, 4))
    check_latent_append(call, torch.compile(foveal.append_kv, fullgraph=True, backend="aot_eager"))
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"v": None}, "only one of v and v_cache"),
        ({"v_cache": None}, "only one of v and v_cache"),
        ({"v": None, "v_cache": None, "v_scale": 0.5}, "v_scale is given without v"),
    ],
)
def test_append_refuses_half_of_the_values(changes, message):
    with pytest.raises(ValueError, match=message):
        appending(CPU, [0], 3, cache_dtype=FP8).but(**changes).run()
