"""torch.vmap's rules for both operators: one call over a larger batch, or else a call for each sample."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveal import _torch
from foveal._attention import _axes
from foveal._attention._options import LEARNABLE, PER_SCORE, TABLE, Options
from foveal._attention._schema import LISTS, TENSORS, unflatten

# The results, and the mapped axis of each.
_Mapped = tuple[tuple[Tensor | None, ...], tuple[int | None, ...]]


class _Role(NamedTuple):
    axes: str
    # Whether it is too large to write out again for each sample or sequence.
    large: bool = False
    # Whether each sample needs its own gradient.
    learned: bool = False


def forward(
    fake: Callable[..., Any], info: Any, dims: Sequence[Any], *arguments: Any, **keywords: Any
) -> _Mapped:
    operator, count = torch.ops.foveal.attention.default, info.batch_size
    options = unflatten(arguments[3:], keywords)
    queries, keys, values = _axes.of_inputs(options)
    roles = [_Role(queries), _Role(keys, large=True), _Role(values, large=True)]
    roles += _option_roles(options, dims[3:])
    folded = _fold_all(arguments, dims, roles, count, options)
    if folded is None:
        return _each_sample(operator, fake, count, dims, arguments, keywords)
    *results, residual = operator(*folded, **keywords)
    mapped = [x.unflatten(0, (count, -1)) for x in results]
    if residual.dim() == 1:
        return (*mapped, residual), (0, 0, 0, None)
    return (*mapped, residual.unflatten(0, (count, -1))), (0, 0, 0, 0)


def backward(
    fake: Callable[..., Any], info: Any, dims: Sequence[Any], *arguments: Any, **keywords: Any
) -> _Mapped:
    operator, count = torch.ops.foveal.attention_backward.default, info.batch_size
    wanted = arguments[8]
    options = unflatten(arguments[9:], keywords)
    learned = [name for name, is_wanted in zip(LEARNABLE, wanted, strict=True) if is_wanted]
    roles = [
        *(_Role(axes, learned=True) for axes in _axes.of_inputs(options)),
        # out, stats, residual, grad_out, grad_lse and wanted
        *map(_Role, ("B.H.", "BH..", "B.H.", "B.H.", "BH.", "")),
        *_option_roles(options, dims[9:], learned),
    ]
    folded = _fold_all(arguments, dims, roles, count, options)
    if folded is None:
        return _each_sample(operator, fake, count, dims, arguments, keywords)
    # out, stats and the residual are laid out as the forward leaves them.
    folded[3:6] = [None if x is None else x.contiguous() for x in folded[3:6]]
    places = 0, 1, 2, *(9 + TENSORS.index(name) if name in TENSORS else 0 for name in LEARNABLE)
    grads = tuple(
        None if grad is None else grad.view(count, *_sample_shape(arguments[place], dims[place]))
        for grad, place in zip(operator(*folded, **keywords), places, strict=True)
    )
    return grads, tuple(None if grad is None else 0 for grad in grads)


def _option_roles(options: Options, dims: Sequence[Any], learned: Sequence[str] = ()) -> list[_Role]:
    """`dims` are the mapped axes of the options' tensors."""
    mapped = {name for name, dim in zip(TENSORS, dims, strict=False) if dim is not None}
    ranks = {name: x.dim() - (name in mapped) for name, x in options.items() if isinstance(x, Tensor)}
    return [
        _Role("")
        if name in LISTS
        else _Role(
            _axes.of_option(name, ranks.get(name, 0), options) or "",
            TABLE[name].shape is PER_SCORE,
            name in learned,
        )
        for name in TENSORS
    ]


def _fold_all(
    arguments: Sequence[Any], dims: Sequence[Any], roles: list[_Role], count: int, options: Options
) -> list[Any] | None:
    """The arguments of one call for all samples, or None if there is no such call."""
    shape = _sample_shape(arguments[0], dims[0])
    # Dropout goes by a sequence's index, which folding would change.
    if count == 0 or len(shape) != 4 or shape[0] == 0 or options.get("dropout_p"):
        return None
    if any(TABLE[name].axes in (None, "P") for name in options):
        return None
    each = list(zip(arguments, dims, roles, strict=False))
    if not all(_can_fold(x, dim, role, shape[0]) for x, dim, role in each if isinstance(x, Tensor)):
        return None
    return [_fold(x, dim, role, count, shape[0]) if isinstance(x, Tensor) else x for x, dim, role in each]


def _is_shared(x: Tensor, dim: int | None, role: _Role) -> bool:
    """Whether it serves any batch as it is."""
    if dim is not None or role.learned or role.axes[0] == "B":
        return False
    return role.axes[0] != "b" or x.dim() < len(role.axes) or x.shape[0] == 1


def _can_fold(x: Tensor, dim: int | None, role: _Role, batch: int) -> bool:
    """A wrong shape cannot, so that the core names it as the caller sees it."""
    if _is_shared(x, dim, role):
        return True
    shape = _sample_shape(x, dim)
    if role.axes[0] not in "Bb" or len(shape) > len(role.axes):
        return False
    if len(shape) == len(role.axes) and shape[0] == batch:
        return dim is not None or batch == 1 or not role.large
    broadcasts = role.axes[0] == "b" and (len(shape) < len(role.axes) or shape[0] == 1)
    return broadcasts and (batch == 1 or not role.large)


def _fold(x: Tensor, dim: int | None, role: _Role, count: int, batch: int) -> Tensor:
    if _is_shared(x, dim, role):
        return x
    x = x[None] if dim is None else x.movedim(dim, 0)
    while x.dim() <= len(role.axes):
        x = x[:, None]
    return x.expand(count, batch, *x.shape[2:]).flatten(0, 1)


def _sample_shape(x: Tensor, dim: int | None) -> list[int]:
    return [size for axis, size in enumerate(x.shape) if axis != dim]


def _each_sample(
    operator: Callable[..., Any],
    fake: Callable[..., Any],
    count: int,
    dims: Sequence[Any],
    arguments: Sequence[Any],
    keywords: Options,
) -> _Mapped:
    leaves, structure = _torch.tree_flatten(list(arguments))
    each = list(zip(leaves, _torch.tree_flatten(list(dims))[0], strict=True))
    if count == 0:
        sample = [x.new_empty(_sample_shape(x, dim)) if isinstance(dim, int) else x for x, dim in each]
        results = [
            None if x is None else x.new_empty(0, *x.shape)
            for x in fake(*structure.unflatten(sample), **keywords)
        ]
    else:
        # The backward of `unbind` is one stack, where that of each `select` would fill a whole tensor.
        columns = [x.unbind(dim) if isinstance(dim, int) else [x] * count for x, dim in each]
        samples = [
            operator(*structure.unflatten(sample), **keywords) for sample in zip(*columns, strict=True)
        ]
        results = [None if parts[0] is None else torch.stack(parts) for parts in zip(*samples, strict=True)]
    return tuple(results), tuple(None if x is None else 0 for x in results)
