"""The operators, methods and torch functions that a traced value supports.

Each is a primitive of the core, or is written here in terms of those. It has PyTorch's signature, and `x` is
traced.
"""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from foveal._functions._trace import INTEGER, REAL, TRUTH, Row, Traced, Value, kind_of, refuse

_Function = Callable[..., Any]

_DTYPES = (torch.bool, torch.int64, torch.float32)
_CASTS = {
    torch.bool: "to_bool",
    torch.int32: "to_int32",
    torch.int64: "to_int64",
    torch.float16: "to_float16",
    torch.bfloat16: "to_bfloat16",
    torch.float32: "to_float32",
    torch.float64: "to_float32",
}
_PYTHON_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


def _unary(operation: str, kind: int | None = None) -> _Function:
    return lambda x: x.trace.emit(operation, kind, x)


def _binary(operation: str, kind: int | None = None) -> _Function:
    return lambda x, other: x.trace.emit(operation, kind, x, other)


def _swapped(operation: str, kind: int | None = None) -> _Function:
    return lambda x, other: x.trace.emit(operation, kind, other, x)


def _logical(operation: str) -> _Function:
    return lambda *xs: xs[0].trace.emit(
        operation, TRUTH, *[xs[0].trace.emit("to_bool", TRUTH, x) for x in xs]
    )


def _cast(dtype: torch.dtype) -> _Function:
    return lambda x: _convert(x, dtype)


def to(x: Any, *targets: Any, dtype: Any = None, **keywords: Any) -> Any:
    """Devices and the other keywords mean nothing for a traced value."""
    for target in (*targets, keywords.get("other"), keywords.get("tensor")):
        if isinstance(target, (Tensor, Traced)):
            dtype = target.dtype  # type: ignore[union-attr]
        elif isinstance(target, (torch.dtype, type)):
            dtype = target
    return x if dtype is None else _convert(x, dtype)


def _convert(x: Any, dtype: Any, non_blocking: bool = False) -> Any:
    dtype = _PYTHON_DTYPES.get(dtype, dtype)
    if dtype not in _CASTS:
        refuse(f"it converts a value to {dtype}", "use bool, or an integer of 32 or 64 bits, or a float")
    return x.trace.emit(_CASTS[dtype], kind_of(dtype), x)


def clone(x: Any) -> Any:
    if x.kind == REAL:
        x.trace.check_grad_mode()
    return x


def new_tensor(x: Any, data: Any, *, dtype: Any = None, **_placement: Any) -> Any:
    return _convert(x.trace.traced(data), x.dtype if dtype is None else dtype).detach()


def full_like(x: Any, fill_value: Any, **keywords: Any) -> Any:
    value = new_tensor(x, fill_value, **keywords)
    return Row(x.trace, [value] * len(x.values())) if isinstance(x, Row) else value


def new_full(x: Any, size: Any, fill_value: Any, **keywords: Any) -> Any:
    if size not in ((), []):
        refuse(f"it makes a tensor of shape {size}", "make one with no axes")
    return new_tensor(x, fill_value, **keywords)


def where(condition: Any, input: Any, other: Any) -> Any:
    if condition.kind != TRUTH:
        refuse("it gives `where` a condition that is not bool")
    return condition.trace.emit("where", None, condition, input, other)


def clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else x.maximum(min)
    return x if max is None else x.minimum(max)


def div(x: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return x / other
    if rounding_mode == "floor":
        return x // other
    if rounding_mode != "trunc":
        refuse(f"it divides with rounding_mode={rounding_mode!r}")
    other = x.trace.traced(other)
    if REAL in (x.kind, other.kind):
        return (x / other).trunc()
    return where((x < 0) == (other < 0), 1, -1) * (x.abs() // other.abs())


def power(x: Any, exponent: Any) -> Any:
    """The usual exponents are part of the program, since they take one or two instructions."""
    if type(exponent) in (int, float):
        if exponent in (1, 2, 3, 4):
            x = x.float() if type(exponent) is float else x
            return x if exponent == 1 else x * x if exponent == 2 else x * x * power(x, exponent - 2)
        if exponent in (0.5, -0.5):
            return x.sqrt() if exponent > 0 else x.rsqrt()
    return x.trace.emit("pow", None, x, exponent)


def gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


def softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    scaled = x * beta
    return where(scaled > threshold, x, scaled.exp().log1p() / beta)


def _reduction(operation: str, convert: _Function) -> _Function:
    def reduce(x: Any, dim: int | None = None) -> Any:
        total, *others = [convert(value) for value in (x.values() if isinstance(x, Row) else [x])]
        for value in others:
            total = x.trace.emit(operation, None, total, value)
        return total

    return reduce


def _extreme(name: str) -> _Function:
    """torch.max and torch.min: of two values, or along a row."""

    def extreme(x: Any, other: Any = None) -> Any:
        if isinstance(other, int):
            refuse(f"it asks {name} for indices", f"use a{name}")
        return _reduction(name, lambda x: x)(x) if other is None else x.trace.emit(name, None, x, other)

    return extreme


def _activation(function: _Function) -> _Function:
    def activation(x: Any, *arguments: Any, inplace: bool = False, **keywords: Any) -> Any:
        if inplace:
            refuse("it changes a value in place")
        return function(x, *arguments, **keywords)

    return activation


def _rounding(operation: str) -> _Function:
    return lambda x: x.trace.emit(operation, REAL, x) if x.kind == REAL else x


_ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", "floordiv": "floor_div", "mod": "remainder"}
_BITWISE = {"and": "and", "or": "or", "xor": "xor", "lshift": "shift_left", "rshift": "shift_right"}
_COMPARISONS = {
    **{name: _binary(name, TRUTH) for name in ("eq", "ne", "lt", "le")},
    "gt": _swapped("lt", TRUTH),
    "ge": _swapped("le", TRUTH),
}
_REAL_FUNCTIONS = "sqrt exp exp2 expm1 log log2 log1p tanh sigmoid erf sin cos atan"

OPERATIONS: dict[str, _Function] = {
    # Operators
    **{f"__{name}__": _binary(operation) for name, operation in (_ARITHMETIC | _BITWISE).items()},
    **{f"__r{name}__": _swapped(operation) for name, operation in (_ARITHMETIC | _BITWISE).items()},
    **{f"__{name}__": function for name, function in _COMPARISONS.items()},
    "__truediv__": _binary("div", REAL),
    "__rtruediv__": _swapped("div", REAL),
    "__pow__": power,
    "__rpow__": _swapped("pow"),
    "__neg__": _unary("neg"),
    "__pos__": lambda x: x,
    "__abs__": _unary("abs"),
    "__invert__": _unary("not"),
    **dict.fromkeys(["__matmul__", "__rmatmul__"], lambda x, other: (x * other).sum()),
    # Arithmetic
    "add": lambda x, other, alpha=1: x + (other if type(alpha) is int and alpha == 1 else other * alpha),
    "sub": lambda x, other, alpha=1: x - (other if type(alpha) is int and alpha == 1 else other * alpha),
    "mul": _binary("mul"),
    "div": div,
    "true_divide": _binary("div", REAL),
    "floor_divide": _binary("floor_div"),
    "remainder": _binary("remainder"),
    "fmod": lambda x, other: where(x < 0, -1, 1) * (x.abs() % abs(other)),
    "pow": power,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1.0 / x,
    "neg": _unary("neg"),
    "abs": _unary("abs"),
    "sign": lambda x: ((x > 0).long() - (x < 0).long()).to(x.dtype),
    **{name: _rounding(name) for name in ("floor", "ceil", "round", "trunc")},
    "maximum": _binary("max"),
    "minimum": _binary("min"),
    "max": _extreme("max"),
    "min": _extreme("min"),
    "clamp": clamp,
    "clamp_min": lambda x, min: x.maximum(min),
    "clamp_max": lambda x, max: x.minimum(max),
    # Comparisons and logic
    **_COMPARISONS,
    **{f"logical_{name}": _logical(name) for name in ("and", "or", "xor", "not")},
    **{f"bitwise_{name}": _binary(name) for name in ("and", "or", "xor")},
    "bitwise_not": _unary("not"),
    "bitwise_left_shift": _binary("shift_left"),
    "bitwise_right_shift": _binary("shift_right"),
    "isnan": lambda x: x != x,
    "isinf": lambda x: x.abs() == math.inf,
    "isfinite": lambda x: x.abs() < math.inf,
    "where": where,
    "masked_fill": lambda x, mask, value: where(x.trace.traced(mask), value, x).to(x.dtype),
    # Transcendental functions
    **{name: _unary(name, REAL) for name in _REAL_FUNCTIONS.split()},
    "rsqrt": lambda x: 1.0 / x.sqrt(),
    "log10": lambda x: x.log2() / math.log2(10),
    "tan": lambda x: x.sin() / x.cos(),
    "sinh": lambda x: 0.5 * (x.expm1() - (-x).expm1()),
    "cosh": lambda x: 0.5 * (x.exp() + (-x).exp()),
    "relu": _activation(lambda x: where(x <= 0, 0, x)),
    "leaky_relu": _activation(lambda x, negative_slope=0.01: where(x > 0, x, x * negative_slope)),
    "elu": _activation(lambda x, alpha=1.0: where(x > 0, x, alpha * x.expm1())),
    "silu": _activation(lambda x: x * x.sigmoid()),
    "gelu": gelu,
    "softplus": softplus,
    "log_sigmoid": lambda x: -softplus(-x),
    # Conversions and constants
    "to": to,
    "type": _convert,
    "type_as": to,
    **{
        name: _cast(getattr(torch, name))
        for name in ("bool", "int", "long", "half", "bfloat16", "float", "double")
    },
    "detach": _unary("detach"),
    "clone": clone,
    "unsqueeze": lambda x, dim: x if type(x) is Value else refuse("it gives a row a second axis"),
    "full_like": full_like,
    "zeros_like": lambda x, **keywords: full_like(x, 0, **keywords),
    "ones_like": lambda x, **keywords: full_like(x, 1, **keywords),
    "new_full": new_full,
    "new_zeros": lambda x, size, **keywords: new_full(x, size, 0, **keywords),
    "new_ones": lambda x, size, **keywords: new_full(x, size, 1, **keywords),
    "new_tensor": new_tensor,
    # Along a row
    "sum": _reduction("add", lambda x: x.long() if x.kind < INTEGER else x),
    "any": _reduction("or", _cast(torch.bool)),
    "all": _reduction("and", _cast(torch.bool)),
    "amax": _reduction("max", lambda x: x),
    "amin": _reduction("min", lambda x: x),
    "dot": lambda x, other: (x * other).sum(),
}
_ALIASES = (
    {"subtract": "sub", "multiply": "mul", "divide": "div", "negative": "neg", "absolute": "abs"}
    | {"clip": "clamp", "arctan": "atan", "matmul": "dot", "special_expit": "sigmoid"}
    | {"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "not_equal": "ne"}
    | {f"special_{name}": name for name in ("erf", "exp2", "expm1", "log1p")}
)
OPERATIONS |= {alias: OPERATIONS[name] for alias, name in _ALIASES.items()}


def _torch_function(_: type, function: Any, _types: Any, arguments: Any = (), keywords: Any = None) -> Any:
    keywords = {} if keywords is None else dict(keywords)
    name = function.__name__
    if name == "__getitem__":
        return look_up(*arguments)
    trace = _trace_among([*arguments, *keywords.values()])
    if not arguments:
        arguments = (keywords.pop("condition" if name == "where" else "input"),)
    if isinstance(function, type(torch.ops.aten.tanh)):
        # attention-gym's tanh is an operator of its own, whose gradient comes from an autograd.Function.
        if str(function) != "approx.tanh":
            refuse(f"it calls torch.ops.{function}")
        return trace.write(f"tanh {arguments[0].name}", REAL)
    if name not in OPERATIONS:
        refuse(f"it calls {name}, which is not supported")
    if name == "where" and function is not torch.where:
        return _where_method(trace.traced(arguments[0]), *arguments[1:], **keywords)
    return OPERATIONS[name](trace.traced(arguments[0]), *arguments[1:], **keywords)


def look_up(tensor: Tensor, index: Any) -> Any:
    return _trace_among(index if type(index) is tuple else (index,)).look_up(tensor, index)


def _trace_among(arguments: Any) -> Any:
    for argument in arguments:
        if isinstance(argument, Traced):
            return argument.trace
    refuse("it puts a traced value in a list, or in another place that takes only tensors")


def _where_method(x: Any, condition: Any, other: Any) -> Any:
    return where(x.trace.traced(condition), x, other)


def _branch(x: Traced) -> NoReturn:
    refuse(
        "it branches on a traced value, as `if`, `and`, `or`, `not`, `in`, `min` and `max` do",
        "use torch.where, &, |, ~, torch.minimum or torch.maximum",
    )


def _number(x: Traced) -> NoReturn:
    refuse(
        "it needs a traced value as a Python number", "use torch's functions, and index tensors, not lists"
    )


def _hash(x: Traced) -> NoReturn:
    refuse("it looks for a traced value in a set or a dict", "compare it, or index a tensor")


def _missing(x: Traced, name: str) -> NoReturn:
    # Python and PyTorch probe for special names.
    if name.startswith("_"):
        raise AttributeError(name)
    refuse(f"it uses {name}, which is not supported")


_MEMBERS: dict[str, Any] = {
    **OPERATIONS,
    **dict.fromkeys(["__int__", "__float__", "item"], _number),
    "where": _where_method,
    "dtype": property(lambda x: _DTYPES[x.kind]),
    "device": property(lambda x: x.trace.device),
    "__bool__": _branch,
    "__hash__": _hash,
    # NumPy's numbers then leave arithmetic to the operators here.
    "__array_ufunc__": None,
    "__getattr__": _missing,
    "__torch_function__": classmethod(_torch_function),
}
for _name, _member in _MEMBERS.items():
    setattr(Traced, _name, _member)
