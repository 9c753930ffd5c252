"""Cases that measure a step against a KV cache, with the peers that can serve one."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

import foveal
from foveal._cli.bench.cases.case import CheckedCalls, Row
from foveal._cli.bench.measuring.check import check_close, check_finite, samples
from foveal._cli.bench.measuring.contenders import (
    OURS,
    Attend,
    UnableError,
    contenders_on,
    fa4_with,
    sdpa_with,
)
from foveal._cli.bench.measuring.race import race
from foveal._cli.bench.measuring.timing import Call
from foveal._cli.bench.workloads.flash_mla import FlashMlaStep
from foveal._cli.bench.workloads.step import Step, StepInputs
from foveal._torch import _benchmarking
from foveal.compat.flash_mla import flash_mla_with_kvcache, get_mla_metadata

CASCADE = "cascade"


def _require_plain_tensors(step: Step) -> None:
    if step.page_size or step.fp8 or step.packed or len(set(step.lengths)) > 1:
        raise UnableError("this peer takes no pages, fp8 or unequal lengths")
    if step.window or step.tree or step.top_k or step.sinks or step.softcap:
        raise UnableError("this peer takes no window, tree, lists of keys, sinks or softcap")
    if step.batch_invariant:
        raise UnableError("this peer has no batch-invariant mode")


def _foveal(step: Step) -> Attend:
    if isinstance(step, FlashMlaStep):
        return _through_flash_mla(step)
    return functools.partial(foveal.attention, **step.options())


def _through_flash_mla(step: FlashMlaStep) -> Attend:
    indices, (schedule, _) = step.places(), get_mla_metadata()
    return lambda q, k, _: flash_mla_with_kvcache(
        q, k, None, None, step.out_size, schedule, is_fp8_kvcache=True, indices=indices
    )[0]


def _cascade(step: Step) -> Attend:
    """One query for each sequence. All attend to the shared prefix as one sequence, which reads it once."""
    options = step.options()
    prefix, own = options["page_table"].tensor_split([step.shared_pages], 1)
    prefix, own = prefix[:1].contiguous(), own.contiguous()
    own_keys = options["seqlens_k"] - step.shared_pages * (step.page_size or 0)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out, lse = foveal.attention(q, k, v, page_table=own, seqlens_k=own_keys, return_lse=True)
        shared, shared_lse = foveal.attention(q.transpose(0, 1), k, v, page_table=prefix, return_lse=True)
        return foveal.merge([out, shared.transpose(0, 1)], [lse, shared_lse.transpose(0, 2)])[0]

    return attend


def _sdpa(backend: SDPBackend, step: Step) -> Attend:
    _require_plain_tensors(step)
    queries, keys = step.queries[0], step.lengths[0]
    # SDPA's own causal mask starts at the top left.
    mask = step.visible(0) if 1 < queries < keys else None
    return sdpa_with(
        backend, attn_mask=mask, is_causal=queries == keys, enable_gqa=step.heads != step.kv_heads
    )


def _flash(step: Step) -> Attend:
    _require_plain_tensors(step)
    forward = functools.partial(
        _benchmarking.flash_attention_forward,
        cum_seq_q=None,
        cum_seq_k=None,
        max_q=step.queries[0],
        max_k=step.lengths[0],
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
    )
    return lambda q, k, v: forward(q, k, v)[0]


def _fa4(step: Step) -> Attend:
    if step.fp8 or step.tree or step.top_k or step.batch_invariant:
        raise UnableError("FlashAttention-4 takes no fp8 cache, tree, lists of keys or batch-invariant mode")
    options = step.options()
    options["seqused_k"], options["learnable_sink"] = options.pop("seqlens_k"), options.pop("sinks", None)
    # With num_splits=0 it chooses the splits itself, as foveal does.
    return fa4_with("flash_attn_varlen_func", max_seqlen_k=max(step.lengths), num_splits=0, **options)


CONTENDERS: dict[str, Callable[[Step], Attend]] = {
    OURS: _foveal,
    CASCADE: _cascade,
    "cudnn": functools.partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
    "flash": _flash,
    "fa4": _fa4,
    "sdpa": functools.partial(_sdpa, SDPBackend.FLASH_ATTENTION),
}


def _plain_attention(step: Step, inputs: StepInputs, sequence: int, kv_head: int) -> Tensor:
    q = step.cut_queries(inputs.q, sequence, kv_head).float()
    k, v = step.cut_cache(inputs, sequence, kv_head)
    visible, out = step.visible(sequence), q.new_empty(*q.shape[:-1], step.out_size)
    sinks = step.sink_logits().view(step.kv_heads, -1)[kv_head]
    for head in range(len(q)):
        scores = step.head_size**-0.5 * q[head] @ k.T
        if step.softcap is not None:
            scores = step.softcap * (scores / step.softcap).tanh()
        scores = scores.where(visible, -torch.inf)
        lse = scores.logsumexp(-1, keepdim=True)
        out[head] = (scores - (lse.logaddexp(sinks[head]) if step.sinks else lse)).exp() @ v
    return out


def checker(step: Step, inputs: StepInputs) -> Callable[[Tensor], None]:
    """Returns a function that raises for a wrong output."""
    expected = {
        sample: _plain_attention(step, inputs, *sample) for sample in samples(step.lengths, step.kv_heads)
    }

    def check(out: Tensor) -> None:
        check_finite("out", out)
        for (sequence, kv_head), right in expected.items():
            part = step.cut_queries(out, sequence, kv_head)
            check_close(f"out of sequence {sequence}, key head {kv_head}", part, right)

    return check


@dataclass(frozen=True)
class Serving:
    """A forward pass alone: in GB/s of the cache in use, in TFLOP/s or in µs."""

    workload: Step
    unit: str = "GB/s"
    phases: ClassVar[Sequence[str]] = ("fwd",)

    def checked_calls(self) -> CheckedCalls:
        step = self.workload
        inputs = step.inputs()
        check = checker(step, inputs)

        def checked_call(_phase: str, contender: str) -> Call:
            call = functools.partial(CONTENDERS[contender](step), *inputs)
            check(call())
            return call

        return checked_call

    def measure(self, name: str, phases: Sequence[str], peers: Sequence[str]) -> Iterator[Row]:
        if "fwd" not in phases:
            return
        step, checked_call = self.workload, functools.partial(self.checked_calls(), "fwd")
        contenders = [peer for peer in contenders_on(step.device, peers) if peer in CONTENDERS]
        amount = step.bytes_in_use() if self.unit == "GB/s" else step.flops()
        yield race(Row(name, "fwd", self.unit), step.device, contenders, checked_call, amount)
