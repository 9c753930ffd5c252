"""install("flash_attn") gives foveal a peer's import name."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from foveal._cli.bench.cases.serving import Serving
from foveal._cli.bench.cases.throughput import Throughput
from foveal._cli.bench.measuring.check import WrongResultError
from foveal._cli.bench.measuring.contenders import CONTENDERS, UnableError
from foveal._cli.bench.workloads.step import Step
from foveal._cli.bench.workloads.variants import DenseBias, Tanh
from foveal._cli.bench.workloads.workload import dense
from foveal.compat.flash_attn import cute
from foveal.compat.flash_attn_3 import flash_attn_interface

SMALL = replace(dense(2, 48, 4, 2, 16, causal=True), device="cpu")
STEP = Step(queries=(1, 1), lengths=(40, 21), heads=4, kv_heads=2, head_size=16, device="cpu")


@pytest.mark.parametrize(
    ("peer", "name", "module"),
    [("fa3", "flash_attn_interface", flash_attn_interface), ("fa4", "flash_attn.cute", cute)],
)
def test_the_drop_in_module_is_not_timed_as_flash_attention(peer, name, module, monkeypatch):
    monkeypatch.setitem(sys.modules, name, module)
    with pytest.raises(UnableError, match="foveal's own drop-in module"):
        CONTENDERS[peer](SMALL)


@pytest.fixture
def fa4(monkeypatch):
    """The drop-in functions, which have FlashAttention-4's signatures, under this module's name."""
    module = SimpleNamespace(
        flash_attn_func=lambda *qkv, **options: cute.flash_attn_func(*qkv, **options),
        flash_attn_varlen_func=lambda *qkv, **options: cute.flash_attn_varlen_func(*qkv, **options),
    )
    monkeypatch.setitem(sys.modules, "flash_attn.cute", module)
    return module


@pytest.mark.parametrize(
    "case",
    [
        Throughput(replace(SMALL, causal=False)),
        Throughput(replace(SMALL, window=9, deterministic=True)),
        Throughput(replace(SMALL, variant=Tanh(1.0))),
        Throughput(replace(SMALL, lengths=(7, 48), packed=True)),
        Serving(replace(STEP, window=9, sinks=True)),
        Serving(replace(STEP, queries=(5, 1), page_size=16, softcap=1.0)),
    ],
    ids=["full", "window", "softcap", "packed", "padded-cache", "paged-cache"],
)
def test_flash_attention_4_passes_the_check_unless_its_scale_is_wrong(case, fa4):
    checked_call = case.checked_calls()
    for phase in case.phases:
        checked_call(phase, "fa4")
    for name, function in vars(fa4).items():
        setattr(fa4, name, lambda *qkv, right=function, **options: right(*qkv, softmax_scale=1, **options))
    with pytest.raises(WrongResultError):
        checked_call("fwd", "fa4")


@pytest.mark.parametrize(
    "case",
    [
        Throughput(replace(SMALL, alibi=True)),
        Throughput(replace(SMALL, dropout=0.1)),
        Throughput(replace(SMALL, variant=DenseBias())),
        Serving(replace(STEP, fp8=True)),
    ],
    ids=["alibi", "dropout", "bias", "fp8"],
)
def test_flash_attention_4_declines(case):
    with pytest.raises(UnableError, match="FlashAttention-4 takes no"):
        case.checked_calls()("fwd", "fa4")
