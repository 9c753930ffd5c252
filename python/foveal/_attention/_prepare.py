"""The steps from a caller's arguments to the core's, shared by all that run or plan an attention call."""

from collections.abc import Mapping

from torch import Tensor

from foveal import _torch
from foveal._attention import _autocast, _mask_fit, _rng
from foveal._attention._options import PUBLIC, Option, Options, normalised
from foveal._runtime._backend import chosen_backend
from foveal._runtime._tensors import check_tensor
from foveal.masks import BlockMask

_NEED_NO_CONVERSION = frozenset(name for name, option in PUBLIC.items() if option.convert is None)


def prepare(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    given: Options,
    caller: str,
    accepted: Mapping[str, Option] = PUBLIC,
    runs: bool = True,
    rows: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, Options]:
    """Returns q, k and v after autocast, and the normalised options, which may be `given` itself.

    `runs` is False for a call that is only planned. `rows` is the whole length, if q and k are shards.
    """
    autocast = _torch.is_any_autocast_enabled()
    if autocast:
        q, k, v = _autocast.inputs(q, k, v, paged=given.get("page_table") is not None)
    if _NEED_NO_CONVERSION.issuperset(given):
        options = given  # The usual call saves a walk over its keywords.
    else:
        if not isinstance(q, Tensor):
            check_tensor(q, "q")
        options = normalised(given, q, caller, accepted)
    if (backend := chosen_backend(q)) is not None and "backend" not in given:
        options["backend"] = backend
    if "column_mask" in options:
        check_tensor(q, "q")
        _mask_fit.enforce(given["column_mask"], q, k, options, rows)
    if "mask_mod" in options and "block_grid" not in options and given.get("block_mask") is not None:
        _check_lengths(given["block_mask"], q, k, options)
    if autocast:
        _autocast.widen_biases(options, q)
    if "dropout_p" in options and _rng.lacks_state(options):
        check_tensor(q, "q")
        options["rng_state"] = _rng.draw_state(q) if runs else _rng.placeholder_state(q)
    return q, k, v, options


def _check_lengths(mask: BlockMask, q: Tensor, k: Tensor, options: Options) -> None:
    """As the core does. It never sees a mask whose function has joined `mask_mod`."""
    check_tensor(k, "k")
    sides = ("queries", q, False), ("keys", k, options.get("page_table") is not None)
    for made_for, (name, x, paged) in zip(mask._values["block_grid"][2:], sides, strict=True):
        if x.dim() > 3 and not paged and x.shape[-3] != made_for:
            raise ValueError(
                f"block_mask was made for {made_for} {name}, but the call has {x.shape[-3]}; "
                "make one of that size"
            )
