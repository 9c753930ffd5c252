"""Every option of an attention call, declared once.

The eager path, the operators, `explain`, the explicit passes and context parallelism all work from `TABLE`.
A new keyword needs a row here and a place in the signature of `foveal.attention`. `out`, `out_dtype` and
`return_lse` have no row, because they only choose the results and where they go.
"""

import enum
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

from torch import Tensor

from foveal._attention import _conversions
from foveal._attention._spreads import ALIGN, WINDOW, Spread
from foveal._functions._program import CAPTURED

# Values by name. They are "normalised" once they are as the extension module reads them. It ignores a None,
# which normalised options can still hold for an option that has no `convert`.
Options: TypeAlias = dict[str, Any]


class Shape(enum.Enum):
    """The tensor shapes that generic code knows how to handle."""

    SEQUENCE_INDEX = enum.auto()  # [B] or [B + 1], placing sequences among the rows
    PER_HEAD = enum.auto()  # [..., Hq]
    PER_SCORE = enum.auto()  # broadcastable to [B, Hq, Sq, Sk]


class Treatment(enum.Enum):
    """What a strategy of context parallelism does with an option, for one rank's part of the call."""

    REFUSED = enum.auto()
    UNCHANGED = enum.auto()
    SLICED = enum.auto()  # according to its Shape
    RESTATED = enum.auto()  # by code of its own, which the strategy lists in its RESTATED_OPTIONS


SEQUENCE_INDEX, PER_HEAD, PER_SCORE = Shape
REFUSED, UNCHANGED, SLICED, RESTATED = Treatment


@dataclass(frozen=True)
class Option:
    # Its type in the operators' schemas: "Tensor", "float", "SymInt", "bool", "str", a list of numbers or a
    # Spread. None if only the explicit passes take it.
    schema: str | Spread | None
    ring: Treatment = REFUSED
    all_to_all: Treatment = REFUSED
    # A tensor's axes, in the letters of `_axes`, or "" for a value that is the same for all sequences and
    # heads. With None, a call on DTensors refuses the option, and vmap makes a call for each sample.
    axes: str | None = None
    _: KW_ONLY
    # As in the signature. The core must treat it as it treats a missing option.
    default: object = None
    # One of `_conversions`. Without one, the value reaches the core as it was given.
    convert: Callable[[Any, str, Tensor], Any] | None = None
    shape: Shape | None = None
    # Whether it gets a gradient. The extension module takes those in the order of the rows.
    learnable: bool = False
    # Whether ranks may give different values. If not, they compare scalars, the shapes of tensors, and the
    # contents of integer and boolean tensors.
    may_differ: bool = False
    # Whether it is a keyword of `foveal.attention`.
    public: bool = True

    def is_default(self, value: object) -> bool:
        """None stands for the default of every option."""
        return value is None or (type(value) is type(self.default) and value == self.default)


TABLE = {
    # name: Option(schema, ring, all_to_all, axes, ...)
    "scale": Option("float", UNCHANGED, UNCHANGED, ""),
    # Sequences
    "cu_seqlens_q": Option("Tensor", RESTATED, UNCHANGED, "P", shape=SEQUENCE_INDEX),
    "cu_seqlens_k": Option("Tensor", RESTATED, UNCHANGED, "P", shape=SEQUENCE_INDEX),
    "max_seqlen_q": Option("SymInt", RESTATED, UNCHANGED, "", may_differ=True),
    "max_seqlen_k": Option("SymInt", RESTATED, UNCHANGED, "", may_differ=True),
    "page_table": Option("Tensor", REFUSED, REFUSED, "B."),
    "starts_k": Option("Tensor", RESTATED, UNCHANGED, "B", shape=SEQUENCE_INDEX),
    "seqlens_q": Option("Tensor", RESTATED, UNCHANGED, "B", shape=SEQUENCE_INDEX),
    "seqlens_k": Option("Tensor", RESTATED, UNCHANGED, "B", shape=SEQUENCE_INDEX),
    # Masks
    "causal": Option("bool", RESTATED, UNCHANGED, "", default=False),
    "window": Option(WINDOW, RESTATED, UNCHANGED, ""),
    "align": Option(ALIGN, RESTATED, UNCHANGED, "B", default="bottom_right"),
    "column_mask": Option("Tensor", RESTATED, RESTATED, "bg..", convert=_conversions.column_mask),
    "column_ranks": Option("Tensor", RESTATED, RESTATED, "b.", public=False),
    "column_causal": Option("bool", RESTATED, RESTATED, "", public=False),
    "column_align": Option("str", RESTATED, RESTATED, "", public=False),
    "mask": Option("Tensor", SLICED, SLICED, "bh..", convert=_conversions.tensor, shape=PER_SCORE),
    "key_indices": Option("Tensor", REFUSED, REFUSED, "B.k.", convert=_conversions.tensor),
    # A function is its program, and what it captures; see _functions/_program.py.
    "mask_mod": Option("str", convert=_conversions.mask_mod),
    "mask_integers": Option("SymInt[]", public=False),
    "mask_floats": Option("float[]", public=False),
    **dict.fromkeys(CAPTURED["mask"], Option("Tensor", public=False)),
    # The fields of BlockMask in foveal/block_mask.h. This first one is the indices of its list.
    "block_mask": Option("Tensor", convert=_conversions.block_mask),
    **dict.fromkeys(
        ["block_counts", "block_whole_indices", "block_whole_counts", "block_classes"],
        Option("Tensor", public=False),
    ),
    "block_grid": Option("SymInt[]", public=False),
    # Score terms
    "softcap": Option("float", UNCHANGED, UNCHANGED, ""),
    "alibi_slopes": Option(
        "Tensor", REFUSED, SLICED, "bH", convert=_conversions.alibi_slopes, shape=PER_HEAD
    ),
    "alibi_distance": Option("str", UNCHANGED, UNCHANGED, "", default="linear"),
    "bias": Option(
        "Tensor", SLICED, SLICED, "bh..", convert=_conversions.biases, shape=PER_SCORE, learnable=True
    ),
    "second_bias": Option("Tensor", SLICED, SLICED, "bh..", shape=PER_SCORE, learnable=True, public=False),
    "sinks": Option(
        "Tensor", RESTATED, SLICED, "H", convert=_conversions.float32, shape=PER_HEAD, learnable=True
    ),
    "score_mod": Option("str", convert=_conversions.score_mod),
    "score_integers": Option("SymInt[]", public=False),
    "score_floats": Option("float[]", public=False),
    **dict.fromkeys(CAPTURED["score"], Option("Tensor", learnable=True, public=False)),
    # fp8
    "q_scale": Option("Tensor", REFUSED, REFUSED, "bk", convert=_conversions.cache_scale),
    "k_scale": Option("Tensor", REFUSED, REFUSED, "bk", convert=_conversions.cache_scale),
    "v_scale": Option("Tensor", REFUSED, REFUSED, "bk", convert=_conversions.cache_scale),
    # (narrow, scales, tail): a latent cache that holds each key in pieces; see MixedKeys in core/problem.h.
    "mixed_keys": Option(None, public=False),
    # Dropout
    "dropout_p": Option("float", UNCHANGED, UNCHANGED, "", default=0.0),
    "rng_state": Option("Tensor", UNCHANGED, UNCHANGED, ".", convert=_conversions.rng_state, may_differ=True),
    # (batch, head, query, key): where this call lies in a larger one, whose dropout pattern it continues.
    "origin": Option(None, public=False),
    # How the call runs
    "deterministic": Option("bool", UNCHANGED, UNCHANGED, "", may_differ=True),
    "batch_invariant": Option("bool", REFUSED, UNCHANGED, "", default=False),
    # The stats then have a third channel, which holds each row's largest score.
    "return_max": Option("bool", REFUSED, REFUSED, "", default=False, convert=_conversions.flag),
    "backend": Option("str", UNCHANGED, UNCHANGED, "", may_differ=True, public=False),
    "allow_tf32": Option(None, public=False),
    # The backward may add v's gradient to k's, and leave zeros in its place; see _latent.py.
    "may_sum_grad_v": Option(None, public=False),
    # q, k and v are [B, N, S, H, D], as in Evoformer attention.
    "two_batch_axes": Option("bool", public=False),
}

PUBLIC = {name: option for name, option in TABLE.items() if option.public}
LEARNABLE = tuple(name for name, option in TABLE.items() if option.learnable)
BIASES = tuple(name for name in LEARNABLE if TABLE[name].shape is PER_SCORE)
SEQUENCE_INDICES = tuple(name for name, option in TABLE.items() if option.shape is SEQUENCE_INDEX)


def spoken(name: str) -> str:
    """What the caller knows an option as."""
    if "_tensor_" in name:
        return f"a tensor of {name.partition('_')[0]}_mod"
    return "bias[1]" if name == "second_bias" else name


def normalised(given: Options, q: Tensor, caller: str, accepted: Mapping[str, Option]) -> Options:
    """Converts the `given` keywords, and leaves out those that are None."""
    options: Options = {}
    if given.get("block_mask") is not None and given.get("mask_mod") is not None:
        given = dict(given)
        options = _conversions.block_mask_and_function(given.pop("block_mask"), given.pop("mask_mod"), q)
    for name, value in given.items():
        option = accepted.get(name)
        if option is None:
            raise TypeError(f"{caller}() got an unexpected keyword argument {name!r}")
        if value is None:
            continue
        if option.convert is None:
            options[name] = value
        elif type(converted := option.convert(value, name, q)) is dict:
            options.update(converted)
        else:
            options[name] = converted
    return options
