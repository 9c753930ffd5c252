"""Restates `Inputs` as a call of `foveal.attention`, and its results in xFormers' layouts."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveal._attention import _autocast, _explicit, _rng
from foveal._attention._options import Options
from foveal._runtime import _strides
from foveal._runtime._strides import strides_may_change
from foveal._runtime._tensors import check_tensor
from foveal.compat import _lse, _stacked
from foveal.compat._axes import check_axes
from foveal.compat._numbers import number
from foveal.compat.xformers.ops.fmha import _alibi, _padded_lse
from foveal.compat.xformers.ops.fmha._records import Context, Gradients, Inputs
from foveal.compat.xformers.ops.fmha.attn_bias import (
    AttentionBias,
    LowerTriangularMaskWithTensorBias,
    _Blocks,
    _PagedBlocks,
)


def check_shapes(inputs: Inputs) -> None:
    """What folding the axes would hide. The core checks the rest."""
    query, key, value = inputs.query, inputs.key, inputs.value
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_tensor(tensor, name)
    if (
        not 3 <= query.dim() == key.dim() == value.dim() <= 5
        or key.shape[:-1] != value.shape[:-1]
        or (query.dim() == 5 and query.shape[2] != key.shape[2])
    ):
        raise ValueError(
            f"query, key and value have shapes {list(query.shape)}, {list(key.shape)} and "
            f"{list(value.shape)}; all must be [B, M, K], [B, M, H, K] or [B, M, G, H, K], with one G, and "
            "key and value may differ only in K"
        )
    if inputs.output_dtype is not None and not getattr(inputs.output_dtype, "is_floating_point", False):
        raise TypeError(f"output_dtype is {inputs.output_dtype!r}; it must be a floating-point dtype")
    if isinstance(inputs.attn_bias, _Blocks) and not query.shape[0] == key.shape[0] == 1:
        raise ValueError(
            f"query and key have batch sizes {query.shape[0]} and {key.shape[0]}; with a "
            f"{type(inputs.attn_bias).__name__} both must be 1"
        )


def tensor_bias(bias: Tensor | AttentionBias | None) -> Tensor | None:
    if isinstance(bias, LowerTriangularMaskWithTensorBias):
        return bias._bias
    return bias if isinstance(bias, Tensor) else None


def keys_and_values(key: Tensor, value: Tensor, every_head: bool = False) -> tuple[Tensor, Tensor]:
    """[B, M, H, K]. Heads that are only expanded over a group become one, unless `every_head` is wanted."""
    if key.dim() == 5 and key.stride(3) == value.stride(3) == 0 and not (every_head or strides_may_change()):
        key, value = key[:, :, :, :1], value[:, :, :, :1]
    return with_one_head_axis(key), with_one_head_axis(value)


def with_one_head_axis(tensor: Tensor) -> Tensor:
    rank = tensor.dim()
    return tensor if rank == 4 else tensor.unsqueeze(2) if rank == 3 else tensor.flatten(2, 3)


class Call:
    """For inputs that have passed `check_shapes`."""

    def __init__(self, inputs: Inputs, explicit_backward: bool = False) -> None:
        self.inputs = inputs
        key, value, bias = inputs.key, inputs.value, inputs.attn_bias
        # Autograd sums an expanded tensor's gradient over the group, so one head can carry the total. But the
        # gradient of a leaf is seen as it is.
        every_head = explicit_backward or (
            key.dim() == 5
            and torch.is_grad_enabled()
            and any(x.requires_grad and x.is_leaf for x in (key, value))
        )
        self.q = with_one_head_axis(inputs.query)
        self.k, self.v = keys_and_values(key, value, every_head)
        self.options: Options = {"scale": number(inputs.scale), "dropout_p": number(inputs.p)}
        self.options.update(_alibi.options(self.q, inputs.use_alibi, inputs.alibi_mode))
        if isinstance(bias, AttentionBias):
            self.options.update(bias._band())
        if (addend := tensor_bias(bias)) is not None:
            self.options["bias"] = self._folded_bias(addend)
        self.blocks = bias if isinstance(bias, _Blocks) else None
        if self.blocks is not None:
            self._pack(self.blocks)

    def attend(self, with_lse: bool, rng_state: Tensor | None = None) -> tuple[Tensor, Any]:
        """The output in xFormers' layout, and the LSE in foveal's. Both are differentiable."""
        dtype = self.inputs.output_dtype
        results = _stacked.attention(
            *(self.q, self.k, self.v),
            **self.options,
            rng_state=rng_state,
            out_dtype=None if dtype is None or dtype == self.q.dtype != torch.float32 else torch.float32,
            return_lse=with_lse,
        )
        out, lse = results if with_lse else (results, None)
        shape = (*self.inputs.query.shape[:-1], out.shape[-1])
        out = out if out.dim() == len(shape) == 4 else out.view(shape)
        return out if dtype is None else out.to(dtype), lse

    def forward(self, packed_lse: bool) -> tuple[Tensor, Context]:
        """Autocast is off, since the backward may be called outside it with the same inputs."""
        inputs = self.inputs
        state = _rng.draw_state(self.q) if _rng.lacks_state(self.options) else None
        with _autocast.disabled(self.q):
            out, lse = self.attend(True, state)
        if not inputs.is_partial:
            lse = _lse.with_empty_rows_high(lse)
            lse = lse if packed_lse else self._padded(lse)
        return out, Context(
            self.shaped_lse(lse), out, None, state, False, inputs.query, inputs.key, inputs.value, out
        )

    def backward(self, context: Context, grad: Tensor) -> Gradients:
        inputs, q = self.inputs, self.q
        if inputs.p != 0 and context.rng_state is None:
            raise ValueError(f"p is {inputs.p}, but the context has no rng_state; use the forward's context")
        grads = _stacked.new_gradients(q, self.k, self.v, self.options)
        addend = tensor_bias(inputs.attn_bias)
        learned = addend is not None and addend.requires_grad
        db = q.new_empty(self.options["bias"].shape, dtype=self.options["bias"].dtype) if learned else None
        _explicit.backward(
            self._like_q(grad, "grad"),
            *(q, self.k, self.v),
            self._like_q(context.out, "output"),
            lse=self._plain_lse(context.lse),
            grads=grads,
            grad_bias=(db, None),
            rng_state=context.rng_state,
            **self.options,
        )
        if db is not None and addend is not None:
            heads = inputs.query.shape[2:-1] if db.shape[1] != 1 else (1,) * (addend.dim() - 3)
            db = db.view(db.shape[0], *heads, *db.shape[2:]).sum_to_size(addend.shape)
        dq, dk, dv = grads
        return Gradients(
            dq.view(inputs.query.shape), dk.view(inputs.key.shape), dv.view(inputs.value.shape), db
        )

    def shaped_lse(self, lse: Tensor) -> Tensor:
        """[B, (G,) H, M], where B is 1 for packed sequences."""
        lse = lse.unsqueeze(0) if lse.dim() == 2 else lse
        return lse.unflatten(1, self.inputs.query.shape[2:4]) if self.inputs.query.dim() == 5 else lse

    def _folded_bias(self, bias: Tensor) -> Tensor:
        query = self.inputs.query
        full = (query.shape[0], *query.shape[2:-1], query.shape[1], self.k.shape[1])
        if bias.dim() != len(full) or any(a != 1 and a != b for a, b in zip(bias.shape, full, strict=True)):
            raise ValueError(
                f"attn_bias has shape {list(bias.shape)}; it must be {list(full)}, or that with some sizes 1"
            )
        if bias.dim() < 5:
            return bias.unsqueeze(1) if bias.dim() == 3 else bias
        bias = bias if bias.requires_grad else _strides.unexpanded(bias)
        return (bias if bias.shape[1:3] == (1, 1) else bias.expand(-1, *full[1:3], -1, -1)).flatten(1, 2)

    def _pack(self, blocks: _Blocks) -> None:
        # The backward of squeeze is a view, unlike that of an index.
        q, k, v = self.q.squeeze(0), self.k.squeeze(0), self.v.squeeze(0)
        # Looking at the host's lists would make each new batch compile again.
        if not torch.compiler.is_compiling():
            blocks._check_covers(q.shape[0], k.shape[0])
        if isinstance(blocks, _PagedBlocks):
            pages, rest = divmod(k.shape[0], blocks.page_size)
            if rest:
                raise ValueError(
                    f"key has {k.shape[0]} rows; it must have a multiple of page_size ({blocks.page_size})"
                )
            k, v = k.unflatten(0, (pages, blocks.page_size)), v.unflatten(0, (pages, blocks.page_size))
        self.q, self.k, self.v = q, k, v
        for name, value in blocks._sequences().items():
            self.options[name] = value.to(q.device) if isinstance(value, Tensor) else value

    def _like_q(self, tensor: Tensor, name: str) -> Tensor:
        check_axes(tensor, name, *self.inputs.query.shape[:-1], self.v.shape[-1])
        if tensor.dtype == self.inputs.output_dtype != self.q.dtype:
            tensor = tensor.float()
        return tensor.reshape(*self.q.shape[:-1], self.v.shape[-1])

    def _padded(self, lse: Tensor) -> Tensor:
        if self.blocks is None:
            return pad(lse, (0, -lse.shape[-1] % 32), value=math.inf)
        longest = self.blocks.q_seqinfo.max_seqlen
        return _padded_lse.from_packed(lse, self.options["cu_seqlens_q"], longest + -longest % 32)

    def _plain_lse(self, lse: Tensor) -> Tensor:
        """Takes either layout, with a last axis that may be too long."""
        check_tensor(lse, "lse")
        batch, rows, *heads, _ = self.inputs.query.shape
        heads = heads or [1]

        def has_shape(batch: int, rows: int) -> bool:
            return list(lse.shape[:-1]) == [batch, *heads] and lse.shape[-1] >= rows

        if has_shape(batch, rows):
            plain = lse.flatten(1, -2)[..., :rows]
            return _lse.with_empty_rows_low(plain if self.blocks is None else plain[0])
        if self.blocks is not None:
            boundaries = self.options["cu_seqlens_q"]
            if has_shape(len(boundaries) - 1, self.blocks.q_seqinfo.max_seqlen):
                return _lse.with_empty_rows_low(_padded_lse.to_packed(lse.flatten(1, -2), boundaries, rows))
        raise ValueError(
            f"lse has shape {list(lse.shape)}; it must be the forward's, such as {[batch, *heads, rows]}"
        )
