"""GPU kernels compile, and the compiler has not quietly made them slow. No GPU is needed."""

import collections
import functools
import itertools
import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import foveal
from foveal import _native, masks
from foveal._attention import _buffers, _explicit
from foveal._cli._warm import Needs
from foveal._runtime import _tensors
from foveal._runtime._kernels import compile_all
from support.backends import BF16, FP16, FP32
from support.caches import E5M2, FP8
from support.compiler_logs import fail_for, serialised, spilled_bytes
from support.features import visible_between
from support.machine_code import compile_for_hopper
from support.strides import STRIDES


def call(rows, heads, head_size, value_size=None, dtype=BF16, **options):
    """Rows are (B, S), or (total,) for 16 packed sequences."""
    if len(rows) == 1:
        options |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), torch.empty(17, dtype=torch.int32))
    shapes = [(heads[0], head_size), (heads[1], head_size), (heads[1], value_size or head_size)]
    return [(*rows, *shape) for shape in shapes], dtype, options


def grid(*shape, dtype=BF16, learned=False):
    return torch.empty(shape, dtype=dtype, requires_grad=learned)


def columns(length):
    return visible_between(torch.arange(length), torch.tensor(length), causal=True)


def within_documents(length):
    ids = grid(length, dtype=torch.int64)
    return lambda b, h, i, j: (j <= i) & (ids[i] == ids[j])


def relative_bias(heads, learned=False):
    table = grid(heads, 257, learned=learned)
    return lambda score, b, h, i, j: score + table[h, (j - i).clamp(-128, 128) + 128]


def listed(length, size, heads=1):
    return masks.blocks(grid(1, heads, -(-length // size), 2, dtype=torch.int64), size)


def evoformer(head_size=32, pair=BF16, **options):
    biases = grid(1, 9, 1, 1, 300), pair and grid(1, 1, 4, 300, 300, dtype=pair, learned=True)
    biases = tuple(bias for bias in biases if bias is not None)
    return call((1, 9, 300), (4, 4), head_size, bias=biases, two_batch_axes=True, **options)


def everything(length, head_size, value_size=None, **options):
    features = {
        "column_mask": columns(length),
        "mask": grid(length, length, dtype=torch.bool),
        "softcap": 30.0,
        "alibi_slopes": grid(2, dtype=FP32),
        "bias": (grid(2, length, length, learned=True), grid(2, 1, 1, length, dtype=FP32, learned=True)),
        "sinks": grid(2, dtype=FP32, learned=True),
        "dropout_p": 0.1,
    }
    return call((2, length), (2, 1), head_size, value_size, **features | options)


def compile_both_passes(shapes, dtype, options):
    tensors = [torch.empty(shape, dtype=dtype) for shape in shapes]
    with ThreadPoolExecutor(2) as pool:
        forward, backward = pool.map(
            lambda backward: _explicit.compile_kernels(*tensors, backward=backward, **options), (False, True)
        )
    assert forward
    assert backward
    return forward + backward


BENCHMARKED = {
    **{
        f"s{length}-d{size}-{'causal' if causal else 'full'}": call(
            (16384 // length, length), (2048 // size,) * 2, size, causal=causal
        )
        for size in (64, 128, 256)
        for length in (1024, 4096, 16384)
        for causal in (False, True)
    },
    "grouped": call((2, 8192), (32, 8), 128, causal=True),
    "short": call((256, 197), (12, 12), 64),
    "d80": call((4, 4096), (16, 16), 80, causal=True),
    "latent": call((4, 4096), (16, 16), 192, 128, causal=True),
    "window": call((1, 16384), (16, 16), 128, causal=True, window=(1023, 0)),
    "packed": call((32768,), (16, 16), 128, causal=True),
    "packed-short": call((32768,), (16, 16), 128, causal=True, max_seqlen_q=1400, max_seqlen_k=1400),
    "deterministic": call((4, 4096), (16, 16), 128, causal=True, deterministic=True),
    "batch-invariant": call((2, 16384), (16, 16), 128, causal=True, batch_invariant=True),
    "dropout": call((4, 4096), (16, 16), 128, causal=True, dropout_p=0.1),
    "alibi": call((4, 4096), (16, 16), 128, causal=True, alibi_slopes=grid(16, dtype=FP32)),
    "bias": call((4, 4096), (16, 16), 128, bias=grid(1, 16, 4096, 4096)),
    "column-mask": call((1, 16384), (16, 16), 128, column_mask=columns(16384)),
    "key-bias": call((4, 4096), (16, 16), 128, bias=grid(1, 16, 1, 4096)),
    "dense-mask": call((4, 4096), (16, 16), 128, mask=grid(16, 4096, 4096, dtype=torch.bool)),
    "score-function": call((1, 16384), (16, 16), 128, causal=True, score_mod=relative_bias(16)),
    "blocks128": call((1, 16384), (16, 16), 128, block_mask=listed(16384, 128, 16)),
    "blocks64": call((1, 16384), (16, 16), 128, block_mask=listed(16384, 64, 16)),
    "d320": call((2, 8192), (8, 8), 320, causal=True),
    "d512": call((2, 8192), (8, 2), 512, causal=True),
}
OTHERS = {
    "ranked-queries": call((2, 300), (8, 2), 128, column_mask=masks.token_tree([-1, -1, *range(298)])),
    "largest-score": call((2, 300), (8, 2), 128, causal=True, return_max=True),
    "d16-fp16": call((2, 300), (2, 2), 16, dtype=FP16),
    "d33-deterministic": call((2, 300), (2, 1), 33, deterministic=True),
    "d64-negative-scale": call((2, 300), (2, 2), 64, scale=-1.0),
    "d80-packed": call((600,), (2, 2), 80, causal=True),
    "d96-fp32-output": call((2, 300), (2, 2), 96, out_dtype=FP32),
    "d160-fp16": call((2, 300), (2, 2), 160, dtype=FP16),
    "d64v256": call((2, 300), (2, 2), 64, 256),
    "d224": call((2, 300), (2, 2), 224),
    "d256-deterministic": call((2, 300), (2, 2), 256, deterministic=True),
    # With those above, each count of 64-channel panels comes full and partly filled, on either side.
    "d112": call((2, 300), (2, 2), 112),
    "d192": call((2, 300), (2, 2), 192),
    "d128v48": call((2, 300), (2, 2), 128, 48),
    "d256v64": call((2, 300), (2, 2), 256, 64),
    "d64-everything": everything(4096, 64),
    "d128-everything": everything(300, 128),
    "d128-everything-deterministic": everything(300, 128, deterministic=True, alibi_distance="sqrt"),
    "d192v128-everything": everything(300, 192, 128),
    "d256-everything": everything(300, 256),
    "d264-fp32-output": call((2, 300), (2, 1), 264, out_dtype=FP32),
    "d576v512": call((600,), (2, 2), 576, 512),
    "d384-everything": everything(300, 384),
    "d64-softcap": call((2, 300), (2, 2), 64, dtype=FP16, softcap=30.0),
    "d128-dense-mask": call((2, 300), (2, 2), 128, mask=grid(300, 300, dtype=torch.bool)),
    "d128-learned-fp32-bias": call((2, 300), (2, 2), 128, bias=grid(2, 300, 300, dtype=FP32, learned=True)),
    "d128-mask-function": call((1, 32768), (16, 16), 128, mask_mod=within_documents(32768)),
    "d64-functions": everything(300, 64, mask_mod=within_documents(300), score_mod=relative_bias(2, True)),
    "d256-blocks": call((2, 300), (2, 1), 256, block_mask=listed(300, 64), deterministic=True),
    "d512-functions": call((2, 300), (2, 1), 512, mask_mod=within_documents(300), score_mod=relative_bias(2)),
    "d32-row-and-head-biases": call(
        (2, 300), (2, 2), 32, bias=(grid(300, 1, learned=True), grid(2, 1, 1, learned=True))
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BENCHMARKED)
def test_benchmarked_kernels_neither_spill_nor_serialise(name):
    kernels = compile_both_passes(*BENCHMARKED[name])
    fail_for([kernel for kernel in kernels if serialised(kernel.log) or spilled_bytes(kernel.log)])


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_other_kernels_do_not_serialise(name):
    fail_for([kernel for kernel in compile_both_passes(*OTHERS[name]) if serialised(kernel.log)])


EVOFORMER = {
    "d32": evoformer(backend="sm80"),
    "d8-deterministic": evoformer(8, deterministic=True, backend="sm80"),
    "d48-no-pair-bias": evoformer(48, None),
    "d64-fp32-pair-bias": evoformer(64, FP32),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EVOFORMER)
def test_evoformer_kernels_keep_their_tiles_in_registers(name):
    kernels = compile_both_passes(*EVOFORMER[name])
    assert sum("evoformer" in kernel.entry for kernel in kernels) == 3
    # ptxas parks a few of this kernel's addresses, which it needs once a step. Narrower chunks are slower.
    allowed = {"foveal_evoformer_backward_dq": 128}
    fail_for([kernel for kernel in kernels if spilled_bytes(kernel.log) > allowed.get(kernel.entry, 0)])


@pytest.mark.slow
@pytest.mark.parametrize(("head_size", "pair"), [(32, BF16), (24, FP32)], ids=["d32", "d24-fp32-pair-bias"])
def test_hoppers_evoformer_kernels_neither_serialise_nor_spill(head_size, pair):
    kernels = compile_both_passes(*evoformer(head_size, pair, backend="sm90"))
    assert sum("hopper" in kernel.entry for kernel in kernels) == 3
    # This one keeps its place in a loop over the rows that failed.
    allowed = {"foveal_evoformer_forward": 48}
    fail_for([k for k in kernels if serialised(k.log) or spilled_bytes(k.log) > allowed.get(k.entry, 0)])


def cache(head_size, dtype=BF16, cached=None, queries=1, **options):
    """Compiles one step against a paged cache."""
    q, pool = grid(2, queries, 8, head_size, dtype=dtype), grid(9, 16, 2, head_size, dtype=cached or dtype)
    indices = {"page_table": grid(2, 64, dtype=torch.int32), "seqlens_k": grid(2, dtype=torch.int32)}
    return functools.partial(_explicit.compile_kernels, q, pool, pool, causal=True, **indices, **options)


FP8_PRODUCTS = {
    "d64": call((1, 16384), (32, 32), 64, dtype=FP8),
    "d128": call((1, 16384), (16, 16), 128, dtype=FP8, causal=True),
    "d192v128": call((600,), (8, 2), 192, 128, dtype=FP8, causal=True),
    "d256": call((1, 16384), (8, 8), 256, dtype=FP8),
    "d80-bias": call((2, 300), (2, 2), 80, dtype=FP8, softcap=30.0, bias=grid(2, 300, 300), out_dtype=FP16),
    "d128-blocks": call((2, 300), (2, 2), 128, dtype=FP8, block_mask=listed(300, 64)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FP8_PRODUCTS)
def test_products_in_fp8_keep_their_tiles_in_registers(name):
    shapes, dtype, options = FP8_PRODUCTS[name]
    kernels = _explicit.compile_kernels(*(grid(*shape, dtype=dtype) for shape in shapes), **options)
    assert any("using Element = e4m3" in kernel.source for kernel in kernels)
    fail_for([kernel for kernel in kernels if serialised(kernel.log) or spilled_bytes(kernel.log)])


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90, 120])
def test_quantise_compiles(capability):
    needs = Needs([capability])
    with needs.listening():
        foveal.quantise(*[torch.zeros(1, 9, 2, 128, dtype=BF16)] * 3)
    kernels = compile_all(needs.sources[capability], capability)
    assert len(kernels) == 4
    fail_for([kernel for kernel in kernels if capability == 90 and spilled_bytes(kernel.log)])


def both_passes(shapes, dtype, options):
    return lambda **target: compile_both_passes(shapes, dtype, options | target)


def named(queries, key_heads=1):
    return grid(2, queries, key_heads, 64, dtype=torch.int32)


# Between them, these use every instruction and every way of fitting shared memory.
PORTABLE = {
    "fused": both_passes(*call((2, 300), (2, 2), 64, causal=True)),
    "wide": both_passes(*call((2, 300), (2, 2), 192, 128)),
    "deterministic": both_passes(*call((2, 300), (2, 2), 32, deterministic=True)),
    "everything": both_passes(*everything(300, 128)),
    "fp32": both_passes(*call((600,), (2, 2), 24, dtype=FP32)),
    "evoformer": both_passes(*evoformer(64, FP32)),
    "key-indices": both_passes(*call((2, 30), (8, 2), 64, key_indices=named(30), return_max=True)),
    "functions": both_passes(
        *call((2, 300), (2, 2), 64, mask_mod=within_documents(300), score_mod=relative_bias(2, True))
    ),
    "blocks": both_passes(*call((2, 300), (2, 2), 64, block_mask=listed(300, 64))),
    "fp8-cache": cache(128, cached=FP8),
    "e5m2-cache": cache(128, cached=E5M2),
    "fp8-queries": cache(128, FP8, queries=300),
    "token-scales": cache(128, cached=FP8, k_scale=grid(9, 16, 2, 1, dtype=FP32)),
}
LARGEST = {
    "d512": both_passes(*call((2, 300), (2, 2), 512)),
    "d576-fp32": both_passes(*call((2, 300), (2, 2), 576, dtype=FP32)),
    "d576-key-indices": both_passes(*call((2, 30), (128, 1), 576, 512, key_indices=named(30))),
    "key-indices-everything": both_passes(*everything(30, 128, key_indices=named(30))),
    "key-indices-fp8-cache": cache(
        576, cached=FP8, key_indices=named(1), k_scale=grid(9, 16, 2, 1, dtype=FP32)
    ),
    "d256-prefill": cache(256, queries=300),
    "d576-fp32-cache": cache(576, FP32, return_max=True),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "capability"),
    [*itertools.product(PORTABLE, (80, 86, 89, 100, 120)), *itertools.product(LARGEST, [86])],
)
def test_sm80_kernels_compile_and_fit_the_device(name, capability):
    kernels = (PORTABLE | LARGEST)[name](backend="sm80", capability=capability)
    # Each kernel asserts that its tiles fit the bytes that it is launched with.
    launched = [
        int(size) for kernel in kernels for size in re.findall(r"kSharedBytes = (\d+)", kernel.source)
    ]
    assert max(launched) <= {80: 163, 100: 227}.get(capability, 99) << 10


@pytest.mark.parametrize(("trains", "kernel"), [(True, "foveal_forward"), (False, "foveal_decode")])
def test_padded_keys_with_odd_strides_count_as_a_cache_only_without_a_backward(trains, kernel):
    q, keys = grid(2, 140, 2, 64), STRIDES["misaligned"](grid(2, 200, 2, 64))
    options = {"seqlens_k": grid(2, dtype=torch.int32)}
    tensors = _buffers.tensors_for_planning(q, keys, keys, None, False, trains, options)[0]
    entries = [entry for entry, _ in _native.forward_sources(tensors, options, _tensors.to_capsule, 90)]
    assert kernel in entries
    assert ("foveal_copy_rows" in entries) == trains


@pytest.mark.parametrize(
    ("queries", "length", "key_heads", "kernel"),
    [
        (32, 5000, 16, "foveal_decode"),
        (33, 5000, 16, "foveal_forward"),
        (8, 5000, 4, "foveal_decode"),
        (9, 5000, 4, "foveal_forward"),
        (128, 400, 16, "foveal_decode"),
        (129, 400, 16, "foveal_forward"),
        (32, 400, 4, "foveal_decode"),
        (33, 400, 4, "foveal_forward"),
    ],
)
def test_few_packed_rows_are_decoded_and_more_of_them_if_keys_are_few(queries, length, key_heads, kernel):
    q, keys = grid(8, queries, 16, 64), grid(8, length, key_heads, 64)
    options = {"seqlens_k": grid(8, dtype=torch.int32)}
    tensors = _buffers.tensors_for_planning(q, keys, keys, None, False, False, options)[0]
    entries = {entry for entry, _ in _native.forward_sources(tensors, options, _tensors.to_capsule, 90)}
    assert entries & {"foveal_decode", "foveal_forward"} == {kernel}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("batch", "options", "helpers"),
    [
        (1, {}, {"foveal_merge_parts"}),
        (1, {"seqlens_k": grid(1, dtype=torch.int32)}, {"foveal_merge_parts"}),
        (1, {"column_mask": columns(2048)}, {"foveal_merge_parts", "foveal_count_steps"}),
        (16, {}, set()),
        (128, {"seqlens_k": grid(128, dtype=torch.int32)}, set()),
    ],
    ids=["few", "few-ragged", "few-sparse", "many", "many-ragged"],
)
def test_only_few_tiles_are_split_and_only_sparse_ones_counted(batch, options, helpers):
    kernels = compile_both_passes(*call((batch, 2048), (8, 2), 64, causal=True, **options))
    assert {kernel.entry for kernel in kernels} & {"foveal_merge_parts", "foveal_count_steps"} == helpers


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("options", [{}, {"seqlens_k": grid(1, dtype=torch.int32)}], ids=["alike", "ragged"])
def test_a_batch_invariant_decode_shares_its_chunks_among_blocks_of_the_tile_kernel(options, capability):
    q, keys = grid(1, 1, 32, 128), grid(1, 8192, 8, 128)
    options = options | {"batch_invariant": True}
    tensors = _buffers.tensors_for_planning(q, keys, keys, None, False, False, options)[0]
    sources = dict(_native.forward_sources(tensors, options, _tensors.to_capsule, capability))
    assert "foveal_decode" not in sources
    assert all("kChunks = true" in sources[entry] for entry in ("foveal_forward", "foveal_merge_parts"))


def test_a_gpu_newer_than_the_nvrtc_gets_kernels_of_its_major_version():
    kernels = cache(64)(backend="sm80", capability=129)
    assert kernels
    assert all(re.search(r"for 'sm_12[0-8]'", kernel.log) for kernel in kernels)


def test_an_nvrtc_that_does_not_know_the_gpu_says_so():
    with pytest.raises(RuntimeError, match=r"NVRTC .* compute capability 99\.0; install"):
        cache(64)(backend="sm80", capability=990)


@pytest.mark.slow
def test_lengths_and_batch_sizes_choose_among_few_kernels():
    kernels = {
        (kernel.entry, kernel.source)
        for batch in (1, 3, 20, 70)
        for length in (1, 77, 128, 333, 640, 1000, 1025, 2048, 3000, 5001)
        for kernel in compile_both_passes(*call((batch, length), (2, 2), 64, causal=True))
    }
    counts = collections.Counter(entry for entry, _ in kernels)
    # Three heights of tile; and dQ left to another kernel, or added up.
    assert counts == {
        "foveal_forward": 3,
        "foveal_backward_dkdv": 2,
        "foveal_backward_dq": 1,
        "foveal_preprocess": 1,
        "foveal_postprocess_dq": 1,
        "foveal_plan_work": 1,
        "foveal_merge_parts": 1,
    }


def training_sources(shapes, dtype, options):
    q, k, v = (torch.empty(shape, dtype=dtype) for shape in shapes)
    forward, backward = _buffers.tensors_for_planning(q, k, v, None, False, True, options)
    return {
        *_native.forward_sources(forward, options, _tensors.to_capsule, 90),
        *_native.backward_sources(backward, options, _tensors.to_capsule, 90),
    }


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("heads", [(2, 2), (16, 16), (8, 2), (32, 8)], ids=str)
@pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])
@pytest.mark.parametrize("head_size", [64, 128])
def test_a_training_workload_needs_few_kernels(packed, head_size, heads, causal):
    generator = random.Random(0)
    sources = set()
    for _ in range(500):
        length = int(2 ** generator.uniform(0, 14))
        batch = int(2 ** generator.uniform(0, min(8, 17 - length.bit_length())))
        rows = (batch * length,) if packed else (batch, length)
        shapes, dtype, options = call(rows, heads, head_size, causal=causal)
        if packed:
            options |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), grid(batch + 1, dtype=torch.int32))
        sources |= training_sources(shapes, dtype, options)
    assert len(sources) <= 10, collections.Counter(entry for entry, _ in sources)


@pytest.mark.slow
def test_only_the_kind_of_a_feature_chooses_kernels():
    def sources(*arguments):
        return {kernel.source for kernel in compile_both_passes(*arguments)}

    other = everything(
        301, 128, softcap=2.0, dropout_p=0.013, window=(9, 9), alibi_slopes=grid(2, 2, dtype=FP32), sinks=None
    )
    assert sources(*other) <= sources(*everything(300, 128))


def check_builds_without_local_memory(list_sources, arguments, capability):
    ((_, source, log),) = compile_all(list_sources(arguments, _tensors.to_capsule, capability), capability)
    assert spilled_bytes(log) == 0, source
    assert " 0 bytes stack frame" in log, source


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "cached", "head_size", "interleaved", "capability"),
    [
        (BF16, BF16, 128, None, 90),
        (BF16, BF16, 128, False, 90),
        (FP16, FP8, 128, True, 90),
        (BF16, E5M2, 128, None, 90),
        (FP32, FP32, 128, False, 80),
        (BF16, FP8, 36, False, 80),
        (FP32, FP16, 36, True, 120),
    ],
)
def test_append_kv_builds(dtype, cached, head_size, interleaved, capability):
    caches = grid(2, 4, 64, 2, head_size, dtype=cached)
    k, v, q, rotated = grid(4, 4, 1, 2, head_size, dtype=dtype)
    cos, sin = grid(2, 64, head_size // 2, dtype=FP32)
    if interleaved is None:
        q = rotated = cos = sin = None
    arguments = (*caches, k, v, grid(4, dtype=torch.int32), q, *[None] * 8, cos, sin, interleaved, rotated)
    check_builds_without_local_memory(_native.append_kv_sources, (*arguments, True, True), capability)


@pytest.mark.slow
@pytest.mark.parametrize(("head_size", "capability"), [(128, 90), (36, 80)])
def test_append_kv_builds_with_slots_and_token_scales(head_size, capability):
    caches, scales = grid(2, 4, 64, 2, head_size, dtype=FP8), grid(2, 4, 64, 2, 1, dtype=FP32)
    k, v, q, rotated = grid(4, 5, 2, head_size)
    indices, tables = grid(2, 5, dtype=torch.int64), grid(2, 64, head_size // 2, dtype=FP32)
    arguments = (*caches, k, v, None, q, *[None] * 4, *scales, *indices, *tables, False, rotated, True, True)
    check_builds_without_local_memory(_native.append_kv_sources, arguments, capability)


@pytest.mark.slow
@pytest.mark.parametrize(("head_size", "backend"), [(72, None), (128, "sm90")])
def test_the_decode_kernel_takes_the_token_scales_that_no_tile_kernel_does(head_size, backend):
    kernels = cache(head_size, cached=FP8, v_scale=grid(9, 16, 2, 1, dtype=FP32))(backend=backend)
    sources = {kernel.entry: kernel.source for kernel in kernels}
    assert "foveal_forward" not in sources
    assert "kTokenScales = true" in sources["foveal_decode"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "result", "parts", "head_size", "capability"),
    [
        (BF16, BF16, 2, 128, 90),
        (FP16, FP32, 16, 128, 90),
        (FP32, FP32, 16, 128, 80),
        (FP32, FP16, 1, 36, 120),
    ],
)
def test_merge_builds(dtype, result, parts, head_size, capability):
    outs, (lse, *lses) = grid(parts, 9, 4, head_size, dtype=dtype), grid(parts + 1, 4, 9, dtype=FP32)
    arguments = (outs.unbind(), lses, grid(9, 4, head_size, dtype=result), lse)
    check_builds_without_local_memory(_native.merge_sources, arguments, capability)


def softmax(shape, dtype=BF16, *, masked=True, causal=False, hiding="exact", layout=lambda x: x):
    """The arguments of both passes. Nothing is read, so the tensors' pages are never touched."""
    x, result = layout(grid(*shape, dtype=dtype)), grid(*shape, dtype=dtype)
    hidden = grid(shape[0], 1, *shape[2:], dtype=torch.uint8) if masked else None
    return (x, hidden, result, 1.0, causal, hiding), (torch.empty_like(result), x, result, 1.0, causal, None)


SOFTMAX = {
    "512": lambda: softmax((64, 16, 512, 512)),
    "1001": lambda: softmax((8, 16, 1000, 1001)),
    "shifted-mask": lambda: softmax((2, 3, 5, 1001)),
    "one-key": lambda: softmax((2, 3, 5, 1), FP32),
    "short-megatron": lambda: softmax((2, 3, 5, 24), FP16, hiding="megatron"),
    "generic-megatron": lambda: softmax((2, 3, 5, 1203), hiding="megatron_generic"),
    "causal": lambda: softmax((2, 3, 5, 4096), FP16, masked=False, causal=True),
    "misaligned": lambda: softmax((2, 3, 5, 1001), FP32, causal=True, layout=STRIDES["misaligned"]),
    "strided": lambda: softmax((2, 3, 5, 1000), layout=STRIDES["channels-first"]),
    "long-strided": lambda: softmax((1, 2, 2, 70_000), layout=STRIDES["channels-first"]),
    "long-aligned": lambda: softmax((1, 1, 2, 300_000)),
    "a-million": lambda: softmax((1, 2, 3, 1_000_003), causal=True),
    "rows-past-2-31": lambda: softmax((2**25 + 1, 1, 64, 1), masked=False),
}


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("name", SOFTMAX)
def test_softmax_builds(name, capability):
    for arguments in SOFTMAX[name]():
        check_builds_without_local_memory(_native.softmax_sources, arguments, capability)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("dtype", "masked", "causal", "count"),
    [(BF16, True, False, 8), (FP32, True, True, 8), (FP16, False, True, 6)],
)
def test_softmax_lengths_and_batch_sizes_choose_among_few_kernels(dtype, masked, causal, count, capability):
    lengths = [*range(1, 300), *(2**power + extra for power in range(9, 23) for extra in (-1, 0, 8, 77))]
    shapes = [(*rows, keys) for rows in ((1, 1, 1), (1, 2, 8), (2, 3, 5)) for keys in lengths]
    sources = {
        source
        for shape in shapes
        for arguments in softmax(shape, dtype, masked=masked, causal=causal)
        for source in _native.softmax_sources(arguments, _tensors.to_capsule, capability)
    }
    # In each pass: whole vectors, a fringe, and rows read twice. The last two may have a shifted mask.
    assert len(sources) == count


PRODUCT_IN_FLIGHT = r"""
extern "C" __global__ void kernel(float* out, unsigned long long a, unsigned long long b) {
  float d[4] = {};
  asm volatile("wgmma.fence.sync.aligned;");
  asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0,%1,%2,%3}, %4, %5, 1, 1, 1, 0, 0;"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(a), "l"(b));
  asm volatile("wgmma.commit_group.sync.aligned;");
  BEFORE_THE_WAIT
  asm volatile("wgmma.wait_group.sync.aligned 0;" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]));
  out[threadIdx.x] = d[0] + d[1] + d[2] + d[3];
}
"""
TOO_MANY_LIVE_VALUES = r"""
extern "C" __global__ void __launch_bounds__(1024, 2) kernel(volatile float* data) {
  float values[100];
#pragma unroll
  for (int i = 0; i < 100; ++i) values[i] = data[i];
#pragma unroll
  for (int i = 0; i < 100; ++i) data[i] = values[99 - i];
}
"""


@pytest.mark.slow
def test_no_array_of_arrays_counts_on_its_members_defaults():
    """NVRTC 13.0 gives them to the first row only, and zeroes the rest. An array of Vectors is safe."""
    numbers = {"bool", "char", "short", "int", "u32", "float"}
    numbers |= {"Element", "Scale", "FourWords", "Piece", "OutPair"}
    without_defaults = {"Accumulator", "Carry", "LocalPieces", "Owned", "PairSquare", "PartStats"}
    written_before_use = {"HiddenQueries", "RowTerms"}
    text = "".join(path.read_text() for path in (Path(__file__).parents[2] / "src/kernels").rglob("*.cuh"))
    found = set(re.findall(r"(\w+)(?:<[^;=]*>)? (?:\(&)?\w+\)?\[[^]=]+\]\[", text)) - {"return"}
    assert found >= without_defaults
    assert found - numbers - without_defaults - written_before_use == set()


def test_the_detectors_detect():
    sound = compile_for_hopper(PRODUCT_IN_FLIGHT.replace("BEFORE_THE_WAIT", "")).log
    assert (serialised(sound), spilled_bytes(sound)) == ([], 0)
    assert serialised(
        compile_for_hopper(PRODUCT_IN_FLIGHT.replace("BEFORE_THE_WAIT", "out[999] = d[0];")).log
    )
    assert spilled_bytes(compile_for_hopper(TOO_MANY_LIVE_VALUES).log) > 0


@pytest.mark.parametrize(
    ("rows", "length", "chosen"), [(96, 96, False), (140, 140, False), (256, 256, True), (4, 256, False)]
)
def test_evoformer_gets_hoppers_forward_where_it_is_faster(rows, length, chosen):
    q, options = grid(1, rows, length, 4, 32), {"bias": grid(1, 1, 4, length, length), "two_batch_axes": True}
    tensors = _buffers.tensors_for_planning(q, q, q, None, False, False, options)[0]
    entries = [entry for entry, _ in _native.forward_sources(tensors, options, _tensors.to_capsule, 90)]
    assert ("foveal_evoformer_hopper_forward" in entries) == chosen
