"""foveal.compat.flash_mla."""

import inspect
import math
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.nn.functional import pad

import foveal
from foveal._attention import _explicit
from foveal.compat import flash_mla as mla
from support.accuracy import Expected
from support.backends import BF16, CPU, FP16, FP32, on
from support.caches import FP8, cached, paged
from support.cases import GRADIENTS, poisoned_allocations
from support.drop_ins import check_drop_in, lowered
from support.key_indices import CPU_LATENT, GPU_LATENT
from support.strides import STRIDES
from support.waits import waits

latent = on(CPU_LATENT, GPU_LATENT)
each_scale = pytest.mark.parametrize("scale", [None, 0.4], ids=["flat", "peaked"])
HEADS = 6
# From no effect to all of the weight. Peaked rows have an LSE near 20.
SINKS = torch.tensor([-math.inf, -3.0, 3.0, 20.0, 45.0, math.inf])
# The bytes of a token in each fp8 format, and q's head size.
FORMATS = {"656": 576, "584": 512, "plain": 576}
each_format = pytest.mark.parametrize("kind", FORMATS)


def decode(q, cache, block_table=None, cache_seqlens=None, head_dim_v=512, **options):
    return mla.flash_mla_with_kvcache(
        q, cache, block_table, cache_seqlens, head_dim_v, *mla.get_mla_metadata(), **options
    )


def with_latent_values(case):
    return case.forward_only().but(v=case.k[..., :512])


def judge(case, out, lse, sinks=None):
    """The LSE is that without sinks. A sink of +inf is judged as one that no score comes near."""
    __tracebackhide__ = True
    assert (out.dtype, lse.dtype) == (case.q.dtype, FP32)
    Expected(case).check({"lse": lowered(lse)} | ({"out": out} if sinks is None else {}))
    if sinks is not None:
        Expected(case.but(sinks=sinks.clamp(max=1e3))).check({"out": out})
        assert not out[..., sinks == math.inf, :].any()


def drawn_indices(shape, count, device, seed=0):
    """Some entries repeat, some are -1, and the first list names nothing."""
    generator = torch.Generator().manual_seed(seed)
    indices = torch.randint(count, shape, generator=generator, dtype=torch.int32)
    indices[torch.rand(shape, generator=generator) < 0.2] = -1
    indices[0, 0] = -1
    return indices.to(device)


def cut(indices, lengths, filler):
    indices = indices.clone()
    for lists, length in zip(indices, lengths.tolist(), strict=True):
        lists[:, length:] = filler
    return indices


def new_cache(kind, pages, page_size, named, seed=0):
    """A cache in which only the `named` tokens are not NaN, and the [tokens, D] keys that it stands for."""
    generator, count = torch.Generator().manual_seed(seed), pages * page_size
    channels, groups = (448, 7) if kind == "584" else (512, 4)
    narrow = (64 * torch.randn(count, groups, channels // groups, generator=generator)).to(FP8)
    tail = torch.randn(count, 64, generator=generator).to(BF16)
    exponents = torch.randint(-8, -4, (count, groups), generator=generator)
    scales = 2.0**exponents * (1 if kind == "584" else 0.5 + torch.rand(count, groups, generator=generator))
    keys = torch.cat([(narrow.float() * scales[..., None]).flatten(1).to(BF16), tail], 1)

    unnamed = ~torch.isin(torch.arange(count), named.cpu())[:, None]

    def paged_bytes(*parts):
        tokens = torch.cat([part.view(torch.uint8).flatten(1) for part in parts], 1)
        return tokens.masked_fill(unnamed, 255).view(pages, -1)

    if kind == "584":
        exponents = pad(exponents + 127, (0, 1), value=255).to(torch.uint8)
        data = torch.cat([paged_bytes(narrow, tail), paged_bytes(exponents)], 1)
    else:
        data = paged_bytes(keys) if kind == "plain" else paged_bytes(narrow, scales, tail)
    # Pages are padded to a multiple of 576 bytes, and the first does not start the storage.
    size = data.shape[1]
    memory = pad(data, (0, 576 - size % 576, 1, 0), value=255).to(named.device)
    cache = memory[1:, :size].view(pages, page_size, 1, -1)
    return cache.view(BF16) if kind == "plain" else cache, keys.to(named.device)


def sparse_call(backend, kind, scale=None, lengths=False, extra=False):
    """The arguments of a sparse decoding step, and the case that they mean."""
    case = backend.but(head_size=FORMATS[kind]).case((3, 2), (3, 1), (HEADS, 1), scale=scale)
    arguments = {"q": case.q, "softmax_scale": scale, "is_fp8_kvcache": kind != "plain"}
    pools = [
        (("cache", "indices", "topk_length"), 3, 64, 70, [70, 0, 33]),
        (("extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length"), 21, 3, 9, [4, 9, 0]),
    ]
    keys, named = [], []
    for seed, (names, pages, page_size, topk, used) in enumerate(pools[: 1 + extra]):
        given = meant = drawn_indices((3, 2, topk), pages * page_size, backend.device, seed)
        used = backend.indices(used) if lengths else None
        if lengths:
            given, meant = cut(given, used, 2**31 - 1), cut(given, used, -1)
        cache, rows = new_cache(kind, pages, page_size, meant, seed)
        arguments |= dict(zip(names, (cache, given, used), strict=True))
        named.append(torch.where(meant < 0, -1, meant + sum(map(len, keys))))
        keys.append(rows)
    k = torch.cat(keys)[None, :, None].expand(3, -1, -1, -1)
    return arguments, with_latent_values(case.but(k=k, key_indices=torch.cat(named, -1)[:, :, None]))


@on(CPU_LATENT, CPU_LATENT.but(dtype=FP16), GPU_LATENT)
@each_scale
@pytest.mark.parametrize(("causal", "key_heads"), [(False, 1), (True, 1), (True, 2)])
def test_dense_decoding(backend, scale, causal, key_heads):
    case = cached(backend, 3, [130, 0, 2, 64], (HEADS, key_heads), causal=causal, scale=scale)
    case = with_latent_values(paged(case, 64))
    call = case.q, case.k, case.options["page_table"], case.options["seqlens_k"]
    for sinks in None, SINKS.to(backend.device):
        out, lse = decode(*call, softmax_scale=scale, causal=causal, attn_sink=sinks)
        judge(case, out, lse, sinks)
        assert lse[1].isposinf().all()
        assert lse[2, :, 0].isposinf().all() == causal


@latent
@each_format
@each_scale
@pytest.mark.parametrize("lengths", [False, True], ids=["whole", "topk_length"])
@pytest.mark.parametrize("extra", [False, True], ids=["one-cache", "two-caches"])
def test_sparse_decoding(backend, kind, scale, lengths, extra):
    arguments, case = sparse_call(backend, kind, scale, lengths, extra)
    for sinks in None, SINKS.to(backend.device):
        with poisoned_allocations():
            out, lse = decode(**arguments, attn_sink=sinks)
        judge(case, out, lse, sinks)
        assert lse[0, :, 0].isposinf().all()


@latent
@each_format
def test_other_forms_of_the_same_step(backend, kind):
    arguments, _ = sparse_call(backend, kind, lengths=True, extra=True)
    arguments["attn_sink"] = SINKS.to(backend.device)
    expected = decode(**arguments)
    integers = {name: x for name, x in arguments.items() if torch.is_tensor(x) and x.dtype == torch.int32}
    forms = [
        {name: x.long() for name, x in integers.items()},
        {name: STRIDES["every-second-channel"](arguments[name]) for name in ("q", "attn_sink", *integers)},
        {"cache": arguments["cache"].contiguous()},
        {"block_table": integers["indices"][0], "cache_seqlens": integers["topk_length"]},
        {
            "q": arguments["q"].clone().requires_grad_(),
            "attn_sink": torch.nn.Parameter(arguments["attn_sink"]),
        },
    ]
    if kind != "plain":
        forms += [{"cache": arguments["cache"].view(dtype)} for dtype in (torch.int8, FP8)]
    for form in forms:
        results = decode(**arguments | form)
        torch.testing.assert_close(results, expected, rtol=0, atol=0)
        assert not results[0].requires_grad
    with torch.autocast(backend.device.type, FP16), torch.inference_mode():
        results = decode(**arguments | {"q": arguments["q"].float()})
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@on(CPU_LATENT)
@pytest.mark.parametrize("out_dtype", [None, FP32])
def test_the_fp8_operator_describes_its_results(backend, out_dtype):
    arguments, case = sparse_call(backend, "656")
    named = torch.arange(3).expand(3, 3), arguments["indices"][:, :, None]
    call = case.q, arguments["cache"], *named, "k_cache", 256, None, out_dtype
    torch.library.opcheck(torch.ops.foveal.flash_mla_fp8, call, test_utils=("test_schema", "test_faketensor"))


@on(CPU_LATENT)
@each_format
def test_a_cache_is_read_in_place_with_no_wait(backend, kind):
    arguments, _ = sparse_call(backend, kind, lengths=True, extra=True)
    owner, name = (foveal, "attention") if kind == "plain" else (_explicit, "forward")
    with mock.patch.object(owner, name, wraps=getattr(owner, name)) as spy, waits() as found:
        decode(**arguments, attn_sink=SINKS)
    assert found == []
    for call, cache in zip(spy.call_args_list, (arguments["cache"], arguments["extra_k_cache"]), strict=True):
        for piece in *call.args[1:], *call.kwargs.get("mixed_keys", ()):
            assert piece.untyped_storage().data_ptr() == cache.untyped_storage().data_ptr()


@latent
@each_format
def test_an_index_past_the_cache_is_a_fault(backend, kind):
    arguments, _ = sparse_call(backend, kind)
    arguments["indices"][1, 1, 5] = 3 * 64
    if backend.is_gpu:
        out, lse = decode(**arguments, attn_sink=SINKS.to(backend.device))
        assert out[1].isnan().all() and lse[1].isnan().all() and out[::2].isfinite().all()
    else:
        with pytest.raises(ValueError, match="names key 192 for query 1 of sequence 1"):
            decode(**arguments)


@latent
@each_format
@pytest.mark.parametrize("empty", ["batch", "topk", "cache"])
def test_a_step_with_nothing_in_it(backend, kind, empty):
    arguments, case = sparse_call(backend, kind)
    indices = arguments["indices"]
    arguments |= {
        "batch": {"q": case.q[:0], "indices": indices[:0]},
        "topk": {"indices": indices[..., :0]},
        "cache": {"cache": arguments["cache"][:0], "indices": torch.full_like(indices, -1)},
    }[empty]
    out, lse = decode(**arguments)
    batch = len(arguments["q"])
    assert (out.shape, lse.shape) == ((batch, 2, HEADS, 512), (batch, HEADS, 2))
    assert not out.any() and lse.isposinf().all()


@on(GPU_LATENT)
@each_format
def test_a_graph_replay_reads_new_indices(backend, kind):
    arguments, _ = sparse_call(backend, kind, lengths=True, extra=True)
    arguments["attn_sink"] = SINKS.to(backend.device)
    before = decode(**arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = decode(**arguments)
    arguments["indices"].copy_(arguments["indices"].flip(1))
    arguments["extra_topk_length"] //= 2
    graph.replay()
    torch.testing.assert_close(results, decode(**arguments), rtol=0, atol=0)
    assert not torch.equal(results[0], before[0])


def prefill_call(backend, scale, key_heads=1):
    """Returns the case, and `indices` and `topk_length` that mean it."""
    case = backend.case((1, 5), (1, 90), (HEADS, key_heads), scale=scale)
    indices, lengths = (
        drawn_indices((5, key_heads, 40), 80, backend.device),
        backend.indices([40, 0, 7, 99, 33]),
    )
    meant = cut(indices, lengths, -1)
    outside = backend.indices([-1, 90, 2**31 - 1, -(2**31)]).repeat(10)
    indices = cut(torch.where(indices < 0, outside, indices), lengths, 85)
    return case.but(v=case.k[..., :512], key_indices=meant[None]), indices, lengths


@on(CPU_LATENT, CPU_LATENT.but(head_size=512), GPU_LATENT)
@pytest.mark.parametrize(("scale", "key_heads"), [(0.04, 1), (0.4, 1), (0.4, 2)])
def test_sparse_prefill(backend, scale, key_heads):
    case, indices, lengths = prefill_call(backend, scale, key_heads)
    case, kv = case.forward_only(), case.k[0].clone()
    kv[80:] = math.nan
    for sinks in None, SINKS.to(backend.device):
        out, largest, lse = mla.flash_mla_sparse_fwd(case.q[0], kv, indices, scale, 512, sinks, lengths)
        judge(case, out[None], lse.T[None], sinks)
        torch.testing.assert_close(largest, Expected(case).top_score[0, ..., 0].float(), rtol=0, atol=1e-4)
        assert largest[1].isneginf().all() and lse[1].isposinf().all()
        assert all(x.is_contiguous() for x in (out, largest, lse))


@latent
@pytest.mark.parametrize("scale", [0.04, 0.4])
@pytest.mark.parametrize("with_sinks", [False, True])
def test_sparse_prefill_has_gradients(backend, scale, with_sinks):
    case, indices, lengths = prefill_call(backend, scale)
    sinks = SINKS.clamp(max=25).to(backend.device).requires_grad_() if with_sinks else None
    q, kv = (x[0].detach().requires_grad_() for x in (case.q, case.k))
    out, _, _ = mla.flash_mla_sparse_fwd(q, kv, indices, scale, attn_sink=sinks, topk_length=lengths)
    out.backward(case.grad_out[0])
    expected = Expected(case.but(sinks=sinks))
    expected.check({"out": out[None], "dq": q.grad[None]} | ({"dsinks": sinks.grad} if with_sinks else {}))
    # kv's gradient is the sum of two, each with its own allowance.
    dk, dv = (expected.targets[name] for name in GRADIENTS[1:])
    error = (kv.grad - (dk.exact + pad(dv.exact, (0, 64)))).abs()
    assert (error <= dk.allowed + pad(dv.allowed, (0, 64))).all()


@on(CPU_LATENT)
def test_sparse_prefill_under_autocast_waits_for_nothing(backend):
    case, indices, lengths = prefill_call(backend, 0.4)
    expected = mla.flash_mla_sparse_fwd(case.q[0], case.k[0], indices, 0.4, 512, SINKS, lengths)
    q, kv = (STRIDES["channels-first"](x[0].float()) for x in (case.q, case.k))
    with torch.autocast("cpu", BF16), waits() as found:
        results = mla.flash_mla_sparse_fwd(q, kv, indices.long(), 0.4, 512, SINKS, lengths.long())
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    assert found == []


@pytest.mark.parametrize("form", ["apart", "kv", "qkv"])
@pytest.mark.parametrize(("causal", "scale"), [(False, None), (True, 2.0)])
def test_dense_prefill(backend, form, causal, scale):
    key_lengths, heads = ([20, 0, 13], (2, 2)) if form == "qkv" else ([31, 4, 9], (4, 2))
    backend = backend.but(value_size=backend.head_size - 8 * (1 + backend.is_gpu))
    case = backend.packed([20, 0, 13], key_lengths, heads, causal=causal, scale=scale)
    starts, size = (case.options["cu_seqlens_q"], case.options["cu_seqlens_k"]), backend.head_size

    def attend(q, k, v):
        function, *arguments = {
            "apart": lambda: (mla.flash_attn_varlen_func, q, k, v, *starts, 20, 31),
            "kv": lambda: (
                mla.flash_attn_varlen_kvpacked_func,
                q,
                torch.cat([k, v], -1),
                *starts,
                20,
                31,
                size,
            ),
            "qkv": lambda: (
                mla.flash_attn_varlen_qkvpacked_func,
                torch.cat([q, k, v], -1),
                starts[0],
                20,
                size,
            ),
        }[form]()
        out, lse = function(*arguments, softmax_scale=scale, causal=causal)
        return out, lse.T

    check_drop_in(case, attend)


@on(CPU)
def test_dense_prefill_applies_dropout_and_determinism(backend):
    case = backend.packed([9], [9])
    starts = case.options["cu_seqlens_q"]
    with mock.patch.object(foveal, "attention", wraps=foveal.attention) as spy:
        out, _ = mla.flash_attn_varlen_qkvpacked_func(
            torch.cat(case.inputs, -1), starts, 9, backend.head_size, 1.0, deterministic=True, is_varlen=False
        )
    assert not out.any()
    assert spy.call_args.kwargs["deterministic"] is True


def test_the_order_of_the_arguments():
    options = "dropout_p softmax_scale causal deterministic is_varlen"
    sequences = "cu_seqlens_qo cu_seqlens_kv max_seqlen_qo max_seqlen_kv"
    for function, names in {
        mla.flash_mla_with_kvcache: "q k_cache block_table cache_seqlens head_dim_v tile_scheduler_metadata "
        "num_splits softmax_scale causal is_fp8_kvcache indices attn_sink extra_k_cache "
        "extra_indices_in_kvcache topk_length extra_topk_length",
        mla.flash_mla_sparse_fwd: "q kv indices sm_scale d_v attn_sink topk_length",
        mla.flash_attn_varlen_func: f"q k v {sequences} {options}",
        mla.flash_attn_varlen_kvpacked_func: f"q kv {sequences} head_dim_qk {options}",
        mla.flash_attn_varlen_qkvpacked_func: f"qkv cu_seqlens max_seqlen head_dim_qk {options}",
    }.items():
        assert list(inspect.signature(function).parameters) == names.split()
    assert mla.get_mla_metadata(torch.ones(2), 128, 1, topk=64) == (mla.FlashMLASchedMeta(), None)


Q, POOL = torch.zeros(2, 1, 4, 576, dtype=BF16), torch.zeros(3, 4, 1, 576, dtype=BF16)
BYTES, INDICES = torch.zeros(3, 4, 1, 656, dtype=torch.uint8), torch.zeros(2, 1, 5, dtype=torch.int32)
LENGTHS = torch.ones(2, dtype=torch.int32)
DENSE = {"q": Q, "cache": POOL, "block_table": INDICES[:, 0], "cache_seqlens": LENGTHS}
SPARSE = {"q": Q, "cache": BYTES, "indices": INDICES, "is_fp8_kvcache": True}
EXTRA = SPARSE | {"extra_k_cache": BYTES, "extra_indices_in_kvcache": INDICES}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (DENSE | {"q": Q[0]}, "q has shape"),
        (DENSE | {"q": Q.to(FP8)}, "q has dtype torch.float8_e4m3fn"),
        (DENSE | {"cache": POOL.to(FP8)}, "k_cache has dtype torch.float8_e4m3fn"),
        (DENSE | {"cache": BYTES}, "k_cache has shape"),
        (DENSE | {"block_table": None}, "block_table has type NoneType"),
        (DENSE | {"cache_seqlens": LENGTHS[:1]}, "cache_seqlens has shape"),
        (DENSE | {"head_dim_v": 577}, "head_dim_v is 577; it must be from 1 to 576"),
        (DENSE | {"head_dim_v": -64}, "head_dim_v is -64"),
        (DENSE | {"causal": "no"}, "causal is 'no'"),
        (DENSE | {"is_fp8_kvcache": True}, "is_fp8_kvcache is True without indices"),
        (DENSE | {"topk_length": LENGTHS}, "topk_length is given without indices"),
        (DENSE | {"extra_k_cache": POOL}, "extra_k_cache is given without indices"),
        (SPARSE | {"softmax_scale": "1"}, "softmax_scale is '1'"),
        (SPARSE | {"causal": True}, "causal is True, but with indices"),
        (SPARSE | {"q": Q.half()}, "q has dtype torch.float16; with is_fp8_kvcache"),
        (SPARSE | {"cache": POOL}, "k_cache has dtype torch.bfloat16; with is_fp8_kvcache"),
        (SPARSE | {"q": Q[..., :512]}, "k_cache has 656 bytes a token, and q has head size 512"),
        (SPARSE | {"q": Q[..., :512], "cache": BYTES[..., :528]}, "k_cache has 528 bytes a token"),
        (SPARSE | {"cache": BYTES[:, ::2]}, "k_cache has strides"),
        (SPARSE | {"cache": BYTES.flatten()[1:657].view(1, 1, 1, 656)}, "k_cache has strides .* offset 1;"),
        (SPARSE | {"indices": INDICES[:1]}, "indices has shape"),
        (SPARSE | {"indices": INDICES.float()}, "indices has dtype torch.float32"),
        (SPARSE | {"topk_length": LENGTHS[:1]}, "topk_length has shape"),
        (SPARSE | {"topk_length": LENGTHS.to("meta")}, "topk_length is on meta"),
        (SPARSE | {"attn_sink": torch.zeros(1)}, "attn_sink has shape"),
        (SPARSE | {"attn_sink": torch.arange(4)}, "attn_sink has dtype torch.int64"),
        (SPARSE | {"extra_topk_length": LENGTHS}, "extra_topk_length is given without extra_k_cache"),
        (EXTRA | {"extra_k_cache": None}, "extra_indices_in_kvcache is given without extra_k_cache"),
        (EXTRA | {"extra_indices_in_kvcache": None}, "extra_indices_in_kvcache has type NoneType"),
        (EXTRA | {"extra_k_cache": BYTES[..., :288]}, "extra_k_cache has 288 bytes a token"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_in_decoding(arguments, message):
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        decode(**arguments)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mla.flash_mla_sparse_fwd(Q[:, 0], POOL, INDICES, 1.0), "kv has shape"),
        (lambda: mla.flash_mla_sparse_fwd(Q[:, 0], POOL[0].half(), INDICES, 1.0), "kv has dtype"),
        (lambda: mla.flash_mla_sparse_fwd(Q[:, 0], POOL[0], INDICES[:, 0], 1.0), "indices has shape"),
        (lambda: mla.flash_mla_sparse_fwd(Q[:, 0], POOL[0], INDICES, 1.0, 600), "d_v is 600"),
        (lambda: mla.flash_attn_varlen_func(*POOL, None, LENGTHS, 1, 1), "cu_seqlens_qo has type NoneType"),
        (lambda: mla.flash_attn_varlen_qkvpacked_func(POOL[0], LENGTHS, 1, 288), "head_dim_qk is 288"),
    ],
)
def test_refusals_in_prefill(call, message):
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        call()


@pytest.mark.slow
@pytest.mark.xdist_group("compiler")
@on(CPU_LATENT)
@pytest.mark.parametrize("kind", ["plain", "584"])
def test_decoding_compiles(backend, kind):
    arguments, case = sparse_call(backend, kind, lengths=True, extra=True)
    compiled = torch.compile(decode, fullgraph=True, backend="aot_eager")
    judge(case, *compiled(**arguments, attn_sink=SINKS), SINKS)
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.xdist_group("compiler")
@on(CPU_LATENT)
def test_sparse_prefill_compiles(backend):
    case, indices, lengths = prefill_call(backend, 0.4)
    compiled = torch.compile(mla.flash_mla_sparse_fwd, fullgraph=True, backend="aot_eager")
    out, _, lse = compiled(case.q[0], case.k[0], indices, 0.4, 512, SINKS, lengths)
    judge(case.forward_only(), out[None], lse.T[None], SINKS)
    torch.compiler.reset()


def test_the_manuals_example_runs():
    page, names = (Path(__file__).parents[2] / "docs/flash-mla.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert names["out"].isfinite().all() and names["lse"].isfinite().all()
