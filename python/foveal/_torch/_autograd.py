"""An operator's derivative, in a form that torch.func can use.

`torch.library.register_autograd` makes a Function that torch.func refuses. This one records a node for a
single level of differentiation and passes the call on to the next, as PyTorch's own operators do.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from foveal import _torch
from foveal._torch._untraced import untraced


def kernel(
    operator: Any,
    check: Callable[[Sequence[Any]], None],
    setup_context: Callable[..., None],
    derivative: Callable[..., tuple[Any, ...]],
) -> Callable[..., Any]:
    """For the Autograd key, with the key set. `check` sees the inputs of every call.

    Those are its positional arguments, with each list's entries in place of the list.
    `derivative` returns a gradient for each of `ctx.needs_input_grad` but the last, which is not an argument.
    """

    def below(keys: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments, **keywords)

    @untraced
    def forward(ctx: Any, *inputs: Any) -> Any:
        keys, arguments, keywords = inputs[-1]
        # A Function turns both modes off, which would hide the call from the transforms around this one.
        nested = _torch.transforms_active()
        with torch.set_grad_enabled(nested), forward_ad._set_fwd_grad_enabled(nested):
            results = below(keys, arguments, keywords)
        setup_context(ctx, arguments, keywords, results)
        return results

    @untraced
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        return *derivative(ctx, *grads), None

    members = {
        "forward": staticmethod(forward),
        "backward": staticmethod(backward),
        "_compiled_autograd_key": staticmethod(torch.autograd.Function._compiled_autograd_key),
    }
    node: Any = type(operator.name().replace("::", "_"), (_SingleLevelFunction,), members)

    @untraced
    def run(keys: Any, *arguments: Any, **keywords: Any) -> Any:
        inputs = [x for argument in arguments for x in (argument if type(argument) is list else (argument,))]
        check(inputs)
        if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs)):
            return below(keys, arguments, keywords)
        with enable_single_level_autograd_function():
            return node.apply(*inputs, (keys, arguments, keywords))

    return run
