"""Writes a program while a user's function runs on stand-ins; include/foveal/function.h has the format.

Numbers and tensors stay out of the text, so new ones need no new kernel. A function is traced on every call,
so nothing that it captures can go stale. torch.compile follows all this as plain Python.
"""

import numbers
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from foveal._runtime._strides import unexpanded

# The kinds of value, in the order in which they promote each other.
TRUTH, INTEGER, REAL = range(3)

# What the core reads in place. Any other dtype is converted first.
_KINDS = {
    torch.bool: TRUTH,
    **dict.fromkeys([torch.uint8, torch.int32, torch.int64], INTEGER),
    **dict.fromkeys([torch.float16, torch.bfloat16, torch.float32], REAL),
}
_ON_INTEGERS = frozenset({"and", "or", "xor", "not", "shift_left", "shift_right"})


class UntraceableError(TypeError):
    """The function does something that a program cannot."""


def refuse(what: str, remedy: str = "") -> NoReturn:
    raise UntraceableError(f"{what}; {remedy}" if remedy else what)


class Traced:
    """What a function computes with. `_operations` gives it the operators and methods of a tensor."""

    trace: "Trace"
    kind: int


class Value(Traced):
    """One number for each (b, h, i, j)."""

    def __init__(self, trace: "Trace", name: str, kind: int) -> None:
        self.trace, self.name, self.kind = trace, name, kind


class Row(Traced):
    """Several. An operation on it is written out for each."""

    def __init__(self, trace: "Trace", values: list[Value]) -> None:
        self.trace, self.kind, self._values = trace, values[0].kind, values

    def values(self) -> list[Value]:
        return self._values

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, int):
            refuse("it indexes a computed row by something other than an int")
        return self.values()[index]

    def __iter__(self) -> Iterator[Value]:
        return iter(self.values())


class Lookup(Row):
    """A captured tensor of which only some axes have an index so far. The others hold None."""

    def __init__(self, trace: "Trace", tensor: Tensor, indices: list[str | None]) -> None:
        self.trace, self.kind, self.tensor, self.indices = trace, kind_of(tensor.dtype), tensor, indices

    def values(self) -> list[Value]:
        free = [axis for axis, index in enumerate(self.indices) if index is None]
        if len(free) != 1 or self.tensor.shape[free[0]] == 0:
            refuse(
                f"it computes with a tensor of shape {[self.tensor.shape[axis] for axis in free]}",
                "index it down to one element, or to one row",
            )
        return [
            self.trace.read(self.tensor, [str(entry) if index is None else index for index in self.indices])
            for entry in range(self.tensor.shape[free[0]])
        ]

    def __getitem__(self, index: Any) -> Any:
        return self.trace.look_up(self.tensor, index, self.indices)


class Trace:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.grad_is_enabled = torch.is_grad_enabled()
        self.lines: list[str] = []
        self.tensors: list[Tensor] = []
        self.integers: list[int] = []
        self.reals: list[float] = []

    def emit(self, operation: str, kind: int | None, *operands: Any) -> Any:
        """The result has the highest kind among the operands, unless `kind` says otherwise."""
        line, highest = operation, TRUTH
        for operand in operands:
            if type(operand) is not Value or operand.trace is not self:
                operand = self.traced(operand)
                if type(operand) is not Value:
                    return self._for_each(operation, kind, operands)
            line += " " + operand.name
            if operand.kind > highest:
                highest = operand.kind
        if highest == REAL:
            if operation in _ON_INTEGERS:
                refuse(f"it applies the bitwise operation {operation!r} to a float")
            self.check_grad_mode()
        return self.write(line, highest if kind is None else kind)

    def check_grad_mode(self) -> None:
        """The core differentiates the whole program, by its own rules."""
        if self.grad_is_enabled and not torch.is_grad_enabled():
            refuse("it computes under torch.no_grad() or in a torch.autograd.Function", "use detach()")

    def write(self, line: str, kind: int) -> Value:
        self.lines.append(line)
        return Value(self, f"%{len(self.lines) - 1}", kind)

    def traced(self, x: Any) -> Any:
        """A number or a captured tensor as a Value or a Row."""
        if isinstance(x, Traced):
            if x.trace is not self:
                refuse("it uses a traced value that was kept from another call", "compute it anew")
            return x
        if isinstance(x, bool):
            return self.emit("to_bool", TRUTH, int(x))
        if isinstance(x, (int, torch.SymInt)):
            self.integers.append(x)  # type: ignore[arg-type]
            return Value(self, f"int{len(self.integers) - 1}", INTEGER)
        if isinstance(x, (float, torch.SymFloat)):
            self.reals.append(x)  # type: ignore[arg-type]
            return Value(self, f"float{len(self.reals) - 1}", REAL)
        if isinstance(x, Tensor):
            return self.look_up(x, ())
        if isinstance(x, numbers.Real):
            return self.traced(int(x) if isinstance(x, numbers.Integral) else float(x))
        refuse(f"it computes with a {type(x).__name__}", "use numbers and tensors")

    def look_up(self, tensor: Tensor, index: Any, earlier: Sequence[str | None] | None = None) -> Any:
        """tensor[index], for the axes that `earlier` leaves free."""
        if tensor.requires_grad:
            self.check_grad_mode()
        indices: list[Any] = [None] * tensor.dim() if earlier is None else list(earlier)
        entries: Sequence[Any] = index if type(index) is tuple else (index,)
        if earlier is None and len(entries) == len(indices):
            # The usual lookup, in a third of the time.
            names = [x.name for x in entries if type(x) is Value and x.kind == INTEGER and x.trace is self]
            if len(names) == len(indices):
                return self.read(tensor, names)
        free = [axis for axis, name in enumerate(indices) if name is None]
        entries = _without_ellipsis(entries, len(free))
        if len(entries) > len(free):
            refuse(f"it gives {len(entries)} indices to a tensor with {len(free)} axes")
        for axis, entry in zip(free, entries, strict=False):
            if not isinstance(entry, slice):
                indices[axis] = self._index(entry, tensor.shape[axis])
            elif any(isinstance(bound, Traced) for bound in (entry.start, entry.stop, entry.step)):
                refuse("it slices a tensor at a computed position")
            else:
                tensor = tensor[(*[slice(None)] * axis, entry)]
        return Lookup(self, tensor, indices) if None in indices else self.read(tensor, indices)

    def read(self, tensor: Tensor, indices: Sequence[str]) -> Value:
        number = 0
        for known in self.tensors:
            if known is tensor:
                break
            number += 1
        else:
            self.tensors.append(tensor)
        return self.write(" ".join([f"lookup tensor{number}", *indices]), kind_of(tensor.dtype))

    def _index(self, entry: Any, size: int) -> str:
        if type(entry) is int and not -size <= entry < size:
            refuse(f"it takes entry {entry} of an axis of size {size}")
        value = self.traced(entry)
        if type(value) is not Value or value.kind != INTEGER:
            refuse("it indexes a tensor by something other than one integer")
        return value.name

    def _for_each(self, operation: str, kind: int | None, operands: Sequence[Any]) -> Row:
        traced = [self.traced(operand) for operand in operands]
        columns = [[x] if type(x) is Value else x.values() for x in traced]
        length = max([len(column) for column in columns])
        if any(len(column) not in (1, length) for column in columns):
            refuse(f"it combines rows of lengths {[len(column) for column in columns]}")
        each = [[column[at % len(column)] for column in columns] for at in range(length)]
        return Row(self, [self.emit(operation, kind, *operands) for operands in each])


def kind_of(dtype: torch.dtype) -> int:
    if dtype in _KINDS:
        return _KINDS[dtype]
    if dtype.is_complex:
        refuse(f"it uses the dtype {dtype}")
    return REAL if dtype.is_floating_point else INTEGER


def readable(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor in a dtype that the core reads. As in PyTorch, one with no axes may be on the CPU."""
    if tensor.dtype not in _KINDS:
        dtype = torch.float32 if tensor.is_floating_point() else torch.int64
        tensor = (
            tensor.to(dtype) if tensor.requires_grad else unexpanded(tensor).to(dtype).expand(tensor.shape)
        )
    if tensor.dim() > 0 or not tensor.is_cpu or device.type == "cpu":
        return tensor
    if tensor.requires_grad or torch.compiler.is_compiling():
        return tensor.to(device)
    # A fill carries the number as a kernel argument. A copy from the host would synchronise.
    return torch.full((), tensor.item(), dtype=tensor.dtype, device=device)


def _without_ellipsis(entries: Sequence[Any], axes: int) -> list[Any]:
    spread: list[Any] = []
    for entry in entries:
        spread += [slice(None)] * (axes - len(entries) + 1) if entry is Ellipsis else [entry]
    return spread
