"""foveal and its peers behind one signature: (q, k, v) -> out, all in the workload's layout."""

import functools
import importlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import foveal
from foveal._cli.bench.workloads.variants import DenseBias, Tanh
from foveal._cli.bench.workloads.workload import Workload
from foveal._torch import _benchmarking
from foveal.masks import from_flashmask

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

OURS = "foveal"
CUEQUIVARIANCE = "cuequivariance"  # a peer in evoformer.py alone


class UnableError(Exception):
    """A peer has no way to express the workload."""


def _decline(workload: Workload, peer: str, **features: str) -> None:
    """`features` maps each field of a workload that the peer cannot express to its name in words."""
    for field, words in (features | {"top_k": "lists of keys"}).items():  # no peer takes those
        if getattr(workload, field):
            raise UnableError(f"{peer} takes no {words}")


def peer_function(module: str, name: str) -> Callable[..., Any]:
    function: Callable[..., Any] = getattr(importlib.import_module(module), name)
    if function.__module__.startswith("foveal."):
        raise UnableError(f"{module}.{name} comes from foveal's own drop-in module")
    return function


def _foveal(workload: Workload) -> Attend:
    attend: Callable[..., Tensor] = functools.partial(foveal.attention, **workload.options())
    if workload.mask is None:
        return attend
    # A training step has a new mask, so converting it is part of the call.
    indices = workload.mask.flashmask_indices(workload.lengths[0], workload.device)
    causal = workload.mask.causal
    return lambda q, k, v: attend(q, k, v, column_mask=from_flashmask(indices, causal=causal))


def sdpa_with(backend: SDPBackend, **options: Any) -> Attend:
    """One of SDPA's kernels, on [B,S,H,D] tensors."""

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(
                q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options
            ).transpose(1, 2)

    return attend


def _sdpa(backend: SDPBackend, workload: Workload) -> Attend:
    _decline(workload, "SDPA", packed="packed sequences", window="window", mask="column mask", alibi="ALiBi")
    variant = workload.variant
    if variant is not None and not isinstance(variant, DenseBias):
        raise UnableError("SDPA takes no functions or blocks")
    return sdpa_with(
        backend,
        attn_mask=None if variant is None else variant.values(workload.score_shape()),
        dropout_p=workload.dropout,
        is_causal=workload.causal,
        enable_gqa=workload.heads != workload.kv_heads,
    )


def _flash(workload: Workload) -> Attend:
    _decline(
        workload, "PyTorch's flash kernel", mask="column mask", alibi="ALiBi", variant="bias or functions"
    )
    if not workload.packed and workload.window is None:
        return _sdpa(SDPBackend.FLASH_ATTENTION, workload)
    cu_seqlens = workload.cu_seqlens() if workload.packed else None
    forward = functools.partial(
        _benchmarking.flash_attention_forward,
        cum_seq_q=cu_seqlens,
        cum_seq_k=cu_seqlens,
        max_q=max(workload.lengths),
        max_k=max(workload.lengths),
        dropout_p=workload.dropout,
        is_causal=workload.causal,
        return_debug_mask=False,
        window_size_left=None if workload.window is None else workload.window - 1,
        window_size_right=None if workload.window is None else 0,
    )
    return lambda q, k, v: forward(q, k, v)[0]


def _flex(workload: Workload) -> Attend:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    _decline(workload, "FlexAttention", dropout="dropout")
    torch.compiler.reset()  # past its limit of recompilations, torch.compile would run the unfused version
    _benchmarking.allow_repeated_backward()
    lengths = torch.tensor(workload.lengths, device=workload.device)
    sequence_of_row = torch.repeat_interleave(lengths)
    sees, add_terms = workload.visibility(), workload.score_terms()

    def visible(_batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        seen = sees(head, query, key)
        return seen & (sequence_of_row[query] == sequence_of_row[key]) if workload.packed else seen

    def modified(score: Tensor, _batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return add_terms(score, head, query, key)

    rows = workload.shapes()[0][-3]
    by_head = workload.variant is not None and workload.variant.mask_mod(workload.score_shape()) is not None
    masked = workload.causal or workload.packed or workload.mask is not None or by_head
    heads = workload.heads if by_head else None
    flex: Callable[..., Any] = functools.partial(
        torch.compile(flex_attention, dynamic=False),
        score_mod=modified if workload.alibi or workload.variant else None,
        block_mask=create_block_mask(visible, None, heads, rows, rows, workload.device) if masked else None,
        enable_gqa=workload.heads != workload.kv_heads,
    )

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        heads_first = (x.view(-1, *x.shape[-3:]).transpose(1, 2) for x in (q, k, v))
        return flex(*heads_first).transpose(1, 2).view(*q.shape[:-1], -1)

    return attend


def _fa3(workload: Workload) -> Attend:
    _decline(
        workload,
        "FlashAttention-3",
        mask="column mask",
        alibi="ALiBi",
        variant="bias or functions",
        dropout="dropout",
    )
    options = workload.options()
    options["window_size"] = options.pop("window", (-1, -1))
    name = "flash_attn_varlen_func" if workload.packed else "flash_attn_func"
    return functools.partial(peer_function("flash_attn_interface", name), **options)


def fa4_with(name: str, window: tuple[int | None, int | None] = (None, None), **options: Any) -> Attend:
    """One of FlashAttention-4's two functions, which return (out, lse)."""
    attend = functools.partial(peer_function("flash_attn.cute", name), window_size=window, **options)
    return lambda q, k, v: attend(q, k, v)[0]


def _fa4(workload: Workload) -> Attend:
    softcap = 0.0
    if isinstance(workload.variant, Tanh):
        softcap, workload = workload.variant.cap, replace(workload, variant=None)
    _decline(
        workload,
        "FlashAttention-4",
        mask="column mask",
        alibi="ALiBi",
        variant="bias or PyTorch functions",
        dropout="dropout",
    )
    name = "flash_attn_varlen_func" if workload.packed else "flash_attn_func"
    return fa4_with(name, softcap=softcap, **workload.options())


CONTENDERS: dict[str, Callable[[Workload], Attend]] = {
    OURS: _foveal,
    "cudnn": functools.partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
    "flash": _flash,
    "efficient": functools.partial(_sdpa, SDPBackend.EFFICIENT_ATTENTION),
    "fa3": _fa3,
    "fa4": _fa4,
    "flex": _flex,
    "sdpa": functools.partial(_sdpa, SDPBackend.FLASH_ATTENTION),  # PyTorch's only fused CPU kernel
}
PEERS_ON = {"cuda": ("cudnn", "flash", "efficient", "fa3", "fa4", "flex"), "cpu": ("sdpa",)}
FORMULA_PEERS = ("plain", "compiled")  # on any device; see softmax.py and evoformer.py
PEERS = (*(name for name in CONTENDERS if name != OURS), CUEQUIVARIANCE, *FORMULA_PEERS)
DEFAULT_PEERS = tuple(name for name in PEERS if name not in ("fa4", "flex", "compiled"))  # slow to compile


def contenders_on(device: str, peers: Iterable[str]) -> list[str]:
    return [OURS, *(name for name in peers if name in PEERS_ON[device])]


def bind(
    attend: Callable[..., Tensor], inputs: Sequence[Tensor], phase: str
) -> Callable[[], tuple[Tensor, ...]]:
    """One pass as a call with no arguments. `inputs` are the arguments of `attend`, and then grad_out.

    It returns (out,) for "fwd", and the arguments' gradients for "bwd".
    """
    *arguments, grad_out = inputs
    if phase == "fwd":
        return lambda: (attend(*arguments),)
    leaves = [x.detach().requires_grad_() for x in arguments]
    out = attend(*leaves)
    return lambda: torch.autograd.grad(out, leaves, grad_out, retain_graph=True)
