"""PyTorch's private names, behind plain ones. No module outside this folder uses any.

A new PyTorch may move them, so this is the folder to check. Most are aliases and not wrappers, which costs a
call nothing and lets torch.compile recognise them.
"""

from collections.abc import Callable, Sized
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._pytree import GetAttrKey, register_pytree_node, tree_flatten

__all__ = ["GetAttrKey", "register_pytree_node", "tree_flatten"]

assert_async = torch._assert_async
increment_version = torch._C._increment_version
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_zero_tensor = Tensor._is_zerotensor
next_node_number = torch.autograd._get_sequence_nr
share_storage = torch._C._is_alias_of  # type: ignore[attr-defined]
transforms_active = torch._C._are_functorch_transforms_active
# A build without CUDA lacks it.
current_raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)

_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_tracing = torch._C._is_tracing
_is_included = torch._C._dispatch_tls_is_dispatch_key_included
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
_VMAP_MODE = torch._C._dispatch_key_parse("VmapMode")


def nothing_intercepts() -> bool:
    """Whether no dispatch mode, tracer, torch.func transform or forward-mode AD is active."""
    # These five together cost less than fetching the thread's set of dispatch keys.
    return not (
        _dispatch_modes()
        or _is_tracing()
        or transforms_active()
        or _is_included(_PRE_DISPATCH)
        or forward_ad._current_level >= 0
    )


def grads_are_batched() -> bool:
    """True in a backward that `is_grads_batched` maps."""
    return _is_included(_VMAP_MODE)


def is_exporting() -> bool:
    # torch 2.11 also traces is_exporting() as true under torch.compile.
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def running_node_number() -> int | None:
    """Autograd numbers its nodes as it makes them. None outside a backward pass."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def node_type(function: type[torch.autograd.Function]) -> type:
    """The type of the `grad_fn` of its results."""
    return function._backward_cls


def direct_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which only adds support for torch.func."""
    return super(torch.autograd.Function, function).apply


def version_of(tensor: Tensor) -> int:
    """Counts the writes to a tensor."""
    return tensor._version


def hooks_of(tensor: Tensor) -> Sized:
    """Those of `register_hook`, later ones too. They outlive the tensor."""
    tensor.register_hook(lambda grad: None).remove()
    return cast(Sized, tensor._backward_hooks)


def is_whole_backward() -> bool:
    """Whether the running backward was given no `inputs`."""
    return bool(torch.autograd._is_checkpoint_valid())
