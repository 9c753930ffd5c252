"""One call in Paddle's terms, and its four outputs."""

import math
from typing import Any, NamedTuple

from foveal.compat._flags import flag
from foveal.compat.paddle._framework import Framework, Tensor, framework_of
from foveal.compat.paddle._passes import Passes

# The LSE and the softmax are padded to this many rows and columns.
_TILE = 128


class Dropout(NamedTuple):
    probability: float
    is_test: bool
    fixed_seed_offset: Tensor = None
    rng_name: str = ""


class Sequences(NamedTuple):
    """If `padded`, each starts at a multiple of its maximum, and the boundaries give only lengths."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int | Tensor
    max_seqlen_k: int | Tensor
    padded: bool = False

    def longest(self) -> list[int]:
        return [x if isinstance(x, int) else int(x.item()) for x in (self.max_seqlen_q, self.max_seqlen_k)]


def version(framework: Framework, deterministic_means_2: bool = True) -> int:
    """Of the kernels that Paddle would choose. Version 3's causal mask ends at the bottom right."""
    chosen = framework.flag("FLAGS_flash_attn_version", 2)
    if chosen not in (2, 3):
        raise ValueError(f"FLAGS_flash_attn_version is {chosen}; it must be 2 or 3")
    return 2 if deterministic_means_2 and _is_deterministic(framework) else chosen


def checked(inputs: dict[str, Tensor], layout: str) -> Framework:
    name, first = next(iter(inputs.items()))
    framework = framework_of(first, name)
    for name, value in inputs.items():
        framework.check_tensor(value, name)
        if value.ndim != layout.count(",") + 1 or (name == "qkv" and value.shape[-3] < 3):
            raise ValueError(f"{name} has shape {list(value.shape)}; it must be {layout}")
    return framework


class Call:
    """Runs the forward. The outputs but `out` cost more work, so each is made when it is asked for."""

    def __init__(
        self,
        framework: Framework,
        inputs: list[Tensor],
        dropout: Dropout,
        *,
        causal: bool,
        version: int = 2,
        sequences: Sequences | None = None,
        attn_mask: Tensor = None,
        **options: Any,
    ) -> None:
        """`inputs` is q, k and v, or qkv. `options` are the core's."""
        self._ops, self._version, self._sequences = framework.ops, version, sequences
        self._is_empty = any(0 in list(x.shape) for x in inputs)
        self._inputs = [framework.autocast(x) for x in inputs]
        first = self._inputs[0]
        options.update(
            causal=flag(causal, "causal"),
            align="bottom_right" if version == 3 else "top_left",
            deterministic=_is_deterministic(framework) or None,
            **_dropout_options(framework, dropout, first),
        )
        if sequences is not None:
            options.update(_sequence_options(framework, sequences))
            if sequences.padded:
                self._inputs[0] = _by_sequence(first, sequences)
        if attn_mask is not None:
            framework.check_tensor(attn_mask, "attn_mask")
            attn_mask = attn_mask.flatten(0, -4) if attn_mask.ndim > 4 else attn_mask
            if attn_mask.dtype == self._ops.bool:
                options["mask"] = attn_mask
            elif attn_mask.is_floating_point():
                self._inputs.append(attn_mask if attn_mask.dtype == first.dtype else attn_mask.float())
            else:
                raise TypeError(f"attn_mask has dtype {attn_mask.dtype}; it must be bool or floating-point")
        self._passes = Passes(framework, len(inputs) == 1, options)
        out = framework.differentiate(self._passes, *self._inputs)
        self.out = out.flatten(0, 1) if sequences is not None and sequences.padded else out

    def outputs(self, return_softmax: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return *self.pair(return_softmax), self.lse(), self.seed_offset()

    def pair(self, return_softmax: bool) -> tuple[Tensor, Tensor]:
        return self.out, self.softmax() if flag(return_softmax, "return_softmax") else None

    def softmax(self) -> Tensor:
        if self._sequences is None:
            batch, heads, queries = self._passes.lse.shape
            keys = self._inputs[0 if self._passes.is_packed else 1].shape[1]
        else:
            batch, heads = len(self._sequences.cu_seqlens_q) - 1, self.out.shape[-2]
            queries, keys = self._sequences.longest()
        with self._ops.no_grad():
            signed = self._passes.signed_probabilities(self._inputs, [batch, heads, queries, keys])
        return self._padded(self._padded(signed, 2), 3).to(self.out.dtype)

    def lse(self) -> Tensor:
        lse = self._passes.lse
        if self._is_empty:
            lse = self._ops.zeros_like(lse)
        if self._version == 3:
            return lse
        lse = self._ops.where(lse == -math.inf, -lse, lse)
        if self._sequences is None:
            return self._padded(lse, 2)
        return lse.transpose(0, 1).flatten(1, 2) if self._sequences.padded else lse

    def seed_offset(self) -> Tensor:
        state = self._passes.options.get("rng_state")
        if state is None or self._is_empty:
            return self._ops.zeros([2], dtype=self._ops.int64, device="cpu")
        return state.clone().cpu()

    def _padded(self, x: Tensor, axis: int) -> Tensor:
        shape = list(x.shape)
        shape[axis] = -shape[axis] % _TILE
        return self._ops.concat([x, x.new_zeros(shape)], axis) if shape[axis] else x


def _is_deterministic(framework: Framework) -> bool:
    return bool(framework.flag("FLAGS_cudnn_deterministic", 0))


def _dropout_options(framework: Framework, dropout: Dropout, like: Tensor) -> dict[str, Any]:
    if not 0 <= dropout.probability <= 1:
        raise ValueError(f"dropout is {dropout.probability!r}; it must be from 0 to 1")
    if flag(dropout.is_test, "is_test") or dropout.probability == 0:
        return {}
    if (state := dropout.fixed_seed_offset) is None:
        return {
            "dropout_p": dropout.probability,
            "rng_state": framework.draw_rng_state(like, dropout.rng_name),
        }
    framework.check_tensor(state, "fixed_seed_offset")
    if state.dtype != framework.ops.int64 or list(state.shape) != [2]:
        raise ValueError(f"fixed_seed_offset is {state.dtype} {list(state.shape)}; it must be int64 [2]")
    return {"dropout_p": dropout.probability, "rng_state": state.clone().to(like.device)}


def _sequence_options(framework: Framework, sequences: Sequences) -> dict[str, Any]:
    options = {}
    for side, boundaries, longest in zip("qk", sequences[:2], sequences[2:4], strict=True):
        framework.check_tensor(boundaries, f"cu_seqlens_{side}")
        if boundaries.ndim != 1 or not len(boundaries):
            raise ValueError(f"cu_seqlens_{side} has shape {list(boundaries.shape)}; it must be [B + 1]")
        if sequences.padded:
            options[f"seqlens_{side}"] = boundaries[1:] - boundaries[:-1]
        else:
            options[f"cu_seqlens_{side}"] = boundaries
            # It is only a hint, so not worth the wait for a tensor's value.
            options[f"max_seqlen_{side}"] = longest if isinstance(longest, int) else None
    return options


def _by_sequence(qkv: Tensor, sequences: Sequences) -> Tensor:
    batch, (queries, keys) = len(sequences.cu_seqlens_q) - 1, sequences.longest()
    if qkv.shape[0] != batch * queries or keys != queries:
        raise ValueError(
            f"qkv has {qkv.shape[0]} rows; with varlen_padded=True that must be {batch} sequences times both "
            f"max_seqlen_q ({queries}) and max_seqlen_k ({keys})"
        )
    return qkv.reshape([batch, queries, *list(qkv.shape)[1:]])
