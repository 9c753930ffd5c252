"""A few calls that between them launch every kernel: to repeat under load, and to run under a sanitizer."""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch.utils._pytree import tree_leaves

import foveal
from foveal import _native
from foveal._cli._warm import Needs
from support import evoformer, fp8, merging, quantising, softmax
from support.appending import appending, check_append, rotary_tables
from support.backends import BF16, CPU, FP32, GPU, GPU_BACKEND
from support.caches import E5M2, cached, paged, quantised
from support.cases import GRADIENTS, check, repeatable, run
from support.features import (
    BLOCKS,
    EVERYTHING,
    MASK_MOD,
    SCORE_MOD,
    Bias,
    visible_between,
    with_biases,
    with_features,
    with_sinks,
)
from support.key_indices import indexed, latent
from support.strides import STRIDES

pytestmark = pytest.mark.timeout(300)


class Family(NamedTuple):
    check: Callable  # runs one call and judges it
    results: Callable  # runs one call and returns its tensors, by name or in order
    repeatable: Sequence  # the names or places of those that are the same in every run


def attention(case):
    return Family(functools.partial(check, case), functools.partial(run, case), repeatable(case))


def in_fp8(case):
    case = fp8.with_exact_weights(case)
    return Family(functools.partial(fp8.check_exact, case), functools.partial(fp8.run, case), ("out", "lse"))


def quantise(backend):
    case = quantising.lopsided(backend.but(head_size=160).packed([300, 0, 20], [150, 9, 40], (4, 2)))
    check = functools.partial(quantising.check_quantised, case)
    return Family(check, lambda: quantising.bits(quantising.quantise(case)), range(7))


def dense(backend, head_size, length, **options):
    return attention(
        backend.but(head_size=head_size).case((1, length), (1, length), (4, 2), causal=True, **options)
    )


def tall(backend, length):
    """Enough items for Hopper's forward to choose the kernel that suits these rows on a full GPU."""
    return attention(backend.case((24, length), (24, length), (12, 4), causal=True).forward_only())


def as_latent(backend):
    return backend.but(head_size=576, value_size=512)


def featured(backend):
    case = backend.but(deterministic=True).packed([300, 5, 140], [260, 300, 77], (4, 2))
    case = with_sinks(
        with_biases(with_features(case, EVERYTHING), [Bias(), Bias("1K", fp32=True)], ["1H", "11"])
    )
    return attention(case.but(k=STRIDES["misaligned"](case.k)))


def row_bias(backend):
    return attention(with_biases(backend.case((2, 200), (2, 200)), [Bias("Q1")], ["BH"]))


def global_keys(backend):
    """One tile of keys that every query sees is split among blocks."""
    keys = torch.arange(2048, device=backend.device)
    mask = visible_between(keys, torch.where(keys < 64, 2048, keys + 100))
    return attention(backend.case((1, 2048), (1, 2048), (2, 1), column_mask=mask, deterministic=True))


def tree(backend):
    case = cached(backend, 4, [700, 90], causal=False)
    cached_tokens = case.options["seqlens_k"] - 4
    mask = foveal.masks.token_tree(
        backend.indices([-1, 0, 0, 1]), cached_tokens=cached_tokens, key_length=705
    )
    return attention(case.but(column_mask=mask))


def rows(backend, deterministic, padded=False, head_size=32):
    variant = backend.but(
        head_size=head_size, deterministic=deterministic, dtype=BF16 if padded else backend.dtype
    )
    case = evoformer.rows_case(variant, (evoformer.KEY, evoformer.PAIR), (1, 9), (150, 150))
    if padded:
        case.biases[0][:, 5:] = case.biases[0][..., 60:] = evoformer.MASKED
    return Family(
        functools.partial(evoformer.check, case),
        functools.partial(evoformer.run, case),
        ["out", *GRADIENTS, *case.learned()] if deterministic else ["out"],
    )


def scores(backend, keys):
    given = softmax.random_scores(backend, (2, 2, 3, keys))
    return Family(
        functools.partial(softmax.check_softmax, given),
        functools.partial(softmax.both_passes, given),
        range(2),
    )


def append(backend):
    call = appending(backend, [3, 17, 0], 4, page_size=16, rotary=rotary_tables(backend, 48, 32))
    return Family(
        functools.partial(check_append, call),
        lambda: [call.run(), call.k_cache.clone(), call.v_cache.clone()],
        range(3),
    )


def merge(backend):
    parts = merging.random_parts(backend)
    merged = functools.partial(foveal.merge, parts.outs, parts.lses)
    return Family(functools.partial(merging.check_merge, parts), merged, range(2))


FAMILIES = {
    "d64": lambda backend: dense(backend, 64, 2100),
    "d128": lambda backend: dense(backend, 128, 1100),
    "d128-deterministic": lambda backend: dense(backend, 128, 700, deterministic=True),
    "d128-ragged": lambda backend: attention(
        backend.but(head_size=128).packed([1100, 600], [1100, 90], (4, 2))
    ),
    "d192v128": lambda backend: dense(backend.but(value_size=128), 192, 400),
    "d256": lambda backend: dense(backend, 256, 400),
    "d256-deterministic": lambda backend: dense(backend, 256, 400, deterministic=True),
    "stored": lambda backend: attention(
        backend.but(head_size=256).case((3, 500), (3, 600), (6, 6), window=(300, 0))
    ),
    "stored-portions": lambda backend: attention(backend.but(head_size=256).case((1, 9000), (1, 9100))),
    "stored-bias": lambda backend: attention(
        with_biases(backend.case((9, 330), (9, 500), (6, 3)), [Bias()], ["1H"])
    ),
    "fused-passes": lambda backend: attention(backend.case((16, 520), (16, 1030), (6, 6))),
    "three-groups": lambda backend: tall(backend, 380),
    "four-groups": lambda backend: tall(backend, 250),
    "long-rows": lambda backend: tall(backend.but(head_size=128), 520),
    "every-feature": featured,
    "row-bias": row_bias,
    "functions": lambda backend: attention(
        with_features(
            with_features(backend.packed([300, 5, 140], [260, 300, 77], (4, 2)), SCORE_MOD), MASK_MOD
        )
    ),
    "split-rows": lambda backend: attention(with_features(backend.case((1, 40), (1, 3000)), SCORE_MOD)),
    "shared-function": lambda backend: attention(
        backend.case((1, 400), (1, 400), (4, 4), mask_mod=lambda b, h, i, j: (i + j) % 3 > 0)
    ),
    "blocks": lambda backend: attention(
        with_features(backend.case((2, 600), (2, 600), (2, 2)), BLOCKS, seed=4)
    ),
    "global-keys": global_keys,
    "decode": lambda backend: attention(cached(backend, 1, [3000, 0, 70])),
    "decode-tree": tree,
    "decode-paged-fp8": lambda backend: attention(quantised(paged(cached(backend, 2, [900, 33])))),
    "mixed-paged": lambda backend: attention(paged(cached(backend, [200, 1, 3], [500, 1200, 9]))),
    "split-keys": lambda backend: attention(backend.but(deterministic=True).case((1, 40), (1, 3000), (6, 2))),
    "chunks": lambda backend: attention(paged(cached(backend, [1, 150], [5000, 900], batch_invariant=True))),
    "prefill-pages-of-1": lambda backend: attention(paged(cached(backend, 90, [2000, 100]), 1)),
    "prefill-e5m2": lambda backend: attention(quantised(cached(backend, [90, 1], [300, 700]), dtype=E5M2)),
    "prefill-fp8": lambda backend: attention(quantised(paged(cached(backend, [90, 1], [2000, 700])))),
    "fp8-products": lambda backend: in_fp8(
        backend.but(head_size=128).case((1, 300), (1, 900), window=(400, 0))
    ),
    "fp8-products-d256": lambda backend: in_fp8(backend.but(head_size=256).case((1, 200), (1, 600))),
    "fp8-products-mixed": lambda backend: in_fp8(
        paged(cached(backend, [150, 1], [700, 300], max_seqlen_q=2), 1)
    ),
    "tiny-sequences": lambda backend: attention(backend.packed([3, 9, 1] * 50, [3, 9, 1] * 50, (8, 2))),
    "key-indices": lambda backend: attention(indexed(backend.packed([40, 3], [300, 77], (40, 2)), 100)),
    "key-indices-paged-fp8": lambda backend: attention(
        quantised(paged(indexed(cached(backend, 2, [900, 33]), 100)))
    ),
    "d320": lambda backend: dense(backend, 320, 200, window=(90, 0)),
    "d512": lambda backend: dense(backend, 512, 200, deterministic=True),
    "latent-decode": lambda backend: attention(
        latent(paged(cached(as_latent(backend), 2, [900, 33], (16, 1))))
    ),
    "latent-decode-fp8": lambda backend: attention(
        latent(quantised(paged(cached(as_latent(backend), 1, [300, 33], (64, 1)))))
    ),
    "latent-key-indices": lambda backend: attention(
        latent(indexed(as_latent(backend).case((1, 20), (1, 200), (64, 1)), 100))
    ),
    "evoformer": lambda backend: rows(backend, deterministic=False),
    "evoformer-padded": lambda backend: rows(backend, deterministic=True, padded=True),
    "evoformer-deterministic": lambda backend: rows(backend, deterministic=True),
    "evoformer-d64": lambda backend: rows(backend, deterministic=False, head_size=64),
    "softmax-warp": lambda backend: scores(backend, 203),
    "softmax-block": lambda backend: scores(backend, 8192),
    "softmax-cluster": lambda backend: scores(backend, 100_001),
    "softmax-chunks": lambda backend: scores(backend, 300_001),
    "append": append,
    "merge": merge,
    "quantise": quantise,
}
if GPU_BACKEND == "sm80":
    FAMILIES |= {
        "fp32-d80": lambda backend: dense(backend.but(dtype=FP32), 80, 300),
        "fp32-d160": lambda backend: dense(backend.but(dtype=FP32), 160, 200),
        "fp32-deterministic": lambda backend: dense(backend.but(dtype=FP32), 64, 200, deterministic=True),
    }


def made(family, backend):
    return FAMILIES[family](GPU.but(name=backend.name, dtype=BF16))


@pytest.mark.parametrize("family", FAMILIES)
def test_once(backend, family):
    made(family, backend).check()


@pytest.mark.parametrize("family", FAMILIES)
def test_bare(backend, family, monkeypatch):
    """For initcheck: nothing fills new tensors before the kernels do, and no reference runs after them."""
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)

    def into_zeros(native_pass, results):
        """initcheck does not see what Hopper's TMA stores."""

        def run_pass(tensors, *rest):
            for result in tensors[results]:
                result.zero_()
            native_pass(tensors, *rest)

        return run_pass

    if backend.name == "sm90":
        monkeypatch.setattr(_native, "forward", into_zeros(_native.forward, slice(3, 4)))
    if backend.name == "sm90" and family.startswith("evoformer"):
        monkeypatch.setattr(_native, "backward", into_zeros(_native.backward, slice(8, 11)))
    for result in tree_leaves(made(family, backend).results()):
        assert not result.cpu().isnan().any()


@pytest.mark.parametrize("family", FAMILIES)
def test_repeats_under_competing_work(backend, family):
    _, results, names = made(family, backend)
    first = results()
    rivals = competing_work() if backend.is_gpu else itertools.repeat(None)
    # Counted on the device, so that the host keeps both streams busy.
    differing = torch.zeros((), dtype=torch.int64, device=backend.device)
    for _ in itertools.islice(rivals, 1000 if backend.is_gpu else 3):
        again = results()
        for name in names:
            differing += (bytes_of(again[name]) != bytes_of(first[name])).sum()
    assert differing.item() == 0


def bytes_of(tensor):
    return tensor.flatten().view(torch.uint8)


def competing_work():
    """Each step queues a kernel on another stream, which holds a few SMs or all of them."""
    streams = [torch.cuda.Stream(priority=priority) for priority in (0, -1)]
    matrices = [torch.ones(size, size, dtype=BF16, device="cuda") for size in (512, 2048, 4096)]
    torch.cuda.synchronize()
    for stream, matrix in itertools.cycle(itertools.product(streams, matrices)):
        with torch.cuda.stream(stream):
            torch.mm(matrix, matrix)
        yield


def test_the_families_launch_every_kernel():
    needs = Needs([90])
    with needs.listening(), foveal.use_backend(GPU_BACKEND):
        for family in FAMILIES:
            made(family, CPU).results()
    assert not needs.refusals
    other_backend = "sm80" if GPU_BACKEND == "sm90" else "sm90"
    files = (Path(__file__).parents[2] / "src/cuda").glob("**/*.*")
    host_code = "".join(path.read_text() for path in files if other_backend not in path.parent.parts[-2:])
    assert {entry for entry, _ in needs.sources[90]} == set(re.findall(r'"(foveal_\w+)"', host_code))
