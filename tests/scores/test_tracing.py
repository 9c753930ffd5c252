"""What a score or mask function may do, judged by running the same function on PyTorch's tensors."""

import inspect
import math
import operator

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import foveal
from foveal import _native
from foveal._cli._warm import Needs
from foveal._functions._operations import OPERATIONS
from support.backends import CPU

# Query i has the score X[i] with its one key, and looks up entry i of the other tensors.
X = torch.tensor([-30.0, -3.7, -2.5, -1.25, -0.3, 0.1, 0.5, 0.9, 1.5, 2.2, 4.6, 25.0])
Y = torch.tensor([1.3, -0.8, 0.7, -2.1, 1.9, -0.45, 3.0, 0.35, -1.1, 0.6, 2.3, -7.0])
M = torch.tensor([-13, -8, -7, -2, -1, 0, 1, 3, 6, 9, 12, 21])
N = torch.tensor([4, -3, 2, -5, 1, 7, -2, 3, -4, 2, 5, -6])
ROWS = torch.randn(12, 5, generator=torch.Generator().manual_seed(0))


def scores_under(score_mod, x=X):
    """With one key, the LSE is the new score."""
    q, k = x.reshape(1, -1, 1, 1), torch.ones(1, 1, 1, 1)
    return foveal.attention(q, k, k, scale=1.0, score_mod=score_mod, return_lse=True)[1].flatten()


def visible_under(mask_mod, queries=12):
    q, k = torch.zeros(1, queries, 1, 1), torch.ones(1, 1, 1, 1)
    return foveal.attention(q, k, k, mask_mod=mask_mod).flatten() == 1


def gradients(result, inputs):
    if not result.requires_grad:
        return [torch.zeros_like(x) for x in inputs]
    weights = torch.arange(1.0, len(result) + 1)
    return torch.autograd.grad(result, inputs, weights, allow_unused=True, materialize_grads=True)


def check(function, *tensors):
    """Of function(score, *entries), the value and every gradient."""
    x, *tensors = (t.detach().requires_grad_(t.is_floating_point()) for t in (X, *tensors))
    learned = [t for t in (x, *tensors) if t.requires_grad]
    expected = torch.stack([function(x[i], *[t[i] for t in tensors]) for i in range(len(x))]).float()
    assert expected.isfinite().all()
    actual = scores_under(lambda score, b, h, i, j: function(score, *[t[i] for t in tensors]), x)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(gradients(actual, learned), gradients(expected, learned))


def within(x):
    return x / 8


def positive(x):
    return abs(x) + 0.25


def same(x):
    return x


def slope_hidden(name):
    """PyTorch cannot differentiate floor division, whose slope is 0."""
    return lambda x: x.detach() if "floor" in name and isinstance(x, torch.Tensor) else x


def named(names, domain):
    return dict.fromkeys(names.split(), domain)


UNARY = {
    **named("neg negative abs absolute sign floor ceil round trunc square clone detach", same),
    **named("tanh sigmoid erf sin cos atan arctan relu isnan isinf isfinite", same),
    **named("exp exp2 expm1 sinh cosh tan", within),
    **named("sqrt rsqrt log log2 log10 log1p reciprocal", positive),
}
BINARY = (
    "add sub subtract mul multiply div divide true_divide floor_divide remainder fmod maximum minimum "
    "max min eq ne lt le gt ge less less_equal greater greater_equal not_equal "
    "logical_and logical_or logical_xor"
)
OPERATORS = "add sub mul truediv floordiv mod eq ne lt le gt ge"
BITWISE = "and or xor"
CASTS = "bool int long half bfloat16 float double"
REDUCTIONS = "sum amax amin max min any all"

# Of the score x, a float y, integers m and n, and a row r.
OTHERS = {
    "__neg__": lambda x, y, m, n, r: -x + -m,
    "__pos__": lambda x, y, m, n, r: +x,
    "__abs__": lambda x, y, m, n, r: abs(x) + abs(m),
    "__invert__": lambda x, y, m, n, r: ~m + ~(x > y),
    "__pow__": lambda x, y, m, n, r: positive(y) ** within(x) + m ** (n % 3),
    "__rpow__": lambda x, y, m, n, r: 1.5 ** within(x) + 2 ** abs(n),
    "__lshift__": lambda x, y, m, n, r: m << abs(n),
    "__rshift__": lambda x, y, m, n, r: m >> abs(n),
    "__rlshift__": lambda x, y, m, n, r: 3 << abs(n),
    "__rrshift__": lambda x, y, m, n, r: -100 >> abs(n),
    "__matmul__": lambda x, y, m, n, r: r @ (r + y),
    "__rmatmul__": lambda x, y, m, n, r: ROWS[0] @ r,
    "add": lambda x, y, m, n, r: torch.add(x, y, alpha=3) + x.sub(y, alpha=0.5),
    "div": lambda x, y, m, n, r: sum(
        weight * torch.div(a, b, rounding_mode=mode)
        for a, b in ((x, y), (m, n))
        for weight, mode in ((1, "floor"), (3, "trunc"))
    ),
    "pow": lambda x, y, m, n, r: torch.pow(positive(x), y / 4) + y.pow(2) + torch.pow(2, y),
    "clamp": lambda x, y, m, n, r: x.clamp(-1, 2) + torch.clamp(x, min=y) + m.clamp(max=3) + m.clamp(2, -2),
    "clip": lambda x, y, m, n, r: x.clip(-1.3, 0.6),
    "clamp_min": lambda x, y, m, n, r: x.clamp_min(0.6) + torch.clamp_min(m, n),
    "clamp_max": lambda x, y, m, n, r: x.clamp_max(y),
    "logical_not": lambda x, y, m, n, r: torch.logical_not(m),
    "bitwise_not": lambda x, y, m, n, r: m.bitwise_not(),
    "bitwise_left_shift": lambda x, y, m, n, r: m.bitwise_left_shift(2),
    "bitwise_right_shift": lambda x, y, m, n, r: torch.bitwise_right_shift(m, abs(n)),
    "isnan": lambda x, y, m, n, r: x.sqrt().isnan(),
    "isinf": lambda x, y, m, n, r: (x / m).isinf() + 2 * x.sqrt().isinf(),
    "isfinite": lambda x, y, m, n, r: (y / m).sqrt().isfinite(),
    "where": lambda x, y, m, n, r: (
        torch.where(x > y, x, 2.0) + y.where(m > 0, n) + torch.where(condition=n > 0, input=y, other=x)
    ),
    "masked_fill": lambda x, y, m, n, r: x.masked_fill(m > n, -4.0) + m.masked_fill(x > y, 2.75),
    "relu": lambda x, y, m, n, r: F.relu(x) + F.relu(x - 0.5),
    "leaky_relu": lambda x, y, m, n, r: F.leaky_relu(x) + F.leaky_relu(y, 0.3),
    "elu": lambda x, y, m, n, r: F.elu(x) + F.elu(y, alpha=0.3),
    "silu": lambda x, y, m, n, r: F.silu(x),
    "gelu": lambda x, y, m, n, r: F.gelu(x) + F.gelu(y, approximate="tanh"),
    "softplus": lambda x, y, m, n, r: F.softplus(4 * x) + F.softplus(y, 2, 1),
    "log_sigmoid": lambda x, y, m, n, r: F.logsigmoid(4 * x),
    "special_expit": lambda x, y, m, n, r: torch.special.expit(x),
    "special_erf": lambda x, y, m, n, r: torch.special.erf(x),
    "special_exp2": lambda x, y, m, n, r: torch.special.exp2(y),
    "special_expm1": lambda x, y, m, n, r: torch.special.expm1(y),
    "special_log1p": lambda x, y, m, n, r: torch.special.log1p(abs(y)),
    "to": lambda x, y, m, n, r: (
        x.to(int) + 2 * y.to(x.device, torch.int32) + m.to(bool) + y.to(m) + x.to("cpu") + y.to(dtype=int)
    ),
    "type": lambda x, y, m, n, r: x.type(torch.int64),
    "type_as": lambda x, y, m, n, r: x.type_as(m) + y.type_as(other=n),
    "unsqueeze": lambda x, y, m, n, r: (r > y.unsqueeze(-1)).sum(dim=-1),
    "full_like": lambda x, y, m, n, r: torch.full_like(m, 2.5) + torch.full_like(r, 1.5).sum(),
    "zeros_like": lambda x, y, m, n, r: torch.zeros_like(x) + y,
    "ones_like": lambda x, y, m, n, r: torch.ones_like(r, dtype=torch.bool).sum(),
    "new_full": lambda x, y, m, n, r: m.new_full((), 2.5) + r.new_full((), 2.5).sum(),
    "new_zeros": lambda x, y, m, n, r: x.new_zeros(()) + y,
    "new_ones": lambda x, y, m, n, r: m.new_ones(size=(), dtype=torch.bool, device=m.device) & (x > y),
    "new_tensor": lambda x, y, m, n, r: x * x.new_tensor(0.25) + m.new_tensor(2.5),
    "dot": lambda x, y, m, n, r: torch.dot(r, r.tanh()),
    "matmul": lambda x, y, m, n, r: torch.matmul(ROWS[0], r),
}


def test_every_operation_has_a_test():
    dunders = {f"__{side}{name}__" for name in f"{OPERATORS} {BITWISE}".split() for side in ("", "r")}
    bitwise = {f"bitwise_{name}" for name in BITWISE.split()}
    assert set(OPERATIONS) <= {*UNARY, *f"{BINARY} {CASTS} {REDUCTIONS}".split(), *OTHERS, *dunders, *bitwise}


@pytest.mark.parametrize("name", UNARY)
def test_unary_operations(name):
    function, domain = getattr(torch, name), UNARY[name]
    check(lambda x: function(domain(x)))
    check(lambda x: getattr(domain(x), name)())
    check(lambda x, n: function(n * n % 5 + 1), N)


@pytest.mark.parametrize("name", BINARY.split())
def test_binary_operations(name):
    function, frozen = getattr(torch, name), slope_hidden(name)
    check(lambda x, y: function(frozen(x), frozen(y)), Y)
    check(lambda x, y: getattr(frozen(x), name)(frozen(y)), Y)
    check(lambda x, m, n: function(m, n), M, N)
    check(lambda x, n: function(frozen(x), n), N)


@pytest.mark.parametrize("name", OPERATORS.split())
@pytest.mark.parametrize(
    "constant", [3, -1.75, torch.tensor(3), torch.tensor(-1.75), np.float32(3)], ids=repr
)
def test_operators(name, constant):
    function, frozen = getattr(operator, name), slope_hidden(name)
    check(lambda x, y: function(frozen(x), frozen(y)), Y)
    check(lambda x, n: function(n, constant), N)
    check(lambda x, n: function(constant, n), N)
    check(lambda x: function(frozen(x), constant))
    # PyTorch cannot differentiate a number modulo a tensor.
    check(lambda x: function(constant, x.detach() if name == "mod" else frozen(x)))


@pytest.mark.parametrize("name", BITWISE.split())
def test_bitwise_operations(name):
    for function in getattr(operator, f"__{name}__"), getattr(torch, f"bitwise_{name}"):
        check(lambda x, m, n, f=function: f(m, n) + 3 * f(m > 0, n > 0), M, N)
        check(lambda x, m, f=function: f(5, m) + f(m, torch.tensor(6)) + f(torch.tensor(True), m > 0), M)
        check(lambda x, f=function: f(True, x > 0))


@pytest.mark.parametrize("name", CASTS.split())
def test_casts(name):
    check(lambda x: getattr(x, name)())
    check(lambda x, m: getattr(m * 1001, name)(), M)


def test_a_cast_to_int32_wraps_round():
    check(lambda x, m: (m + 2**32).int(), M)


@pytest.mark.parametrize("name", REDUCTIONS.split())
def test_reductions(name):
    function = getattr(torch, name)
    check(lambda x, r: function(r * x), ROWS)
    check(lambda x, r: getattr(r > x, name)(), ROWS)


@pytest.mark.parametrize("name", OTHERS)
def test_other_operations(name):
    check(OTHERS[name], Y, M, N, ROWS)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, 5, 2.0, 0.5, -0.5, -1.0, 1.7])
def test_powers(exponent):
    check(lambda x: positive(within(x)) ** exponent)
    check(lambda x, n: abs(n) ** exponent, N)


def test_a_tie_gives_the_first_operand_the_whole_gradient():
    x, y = X.clone().requires_grad_(), X.clone().requires_grad_()
    result = scores_under(lambda score, b, h, i, j: score.maximum(y[i]) + 2 * y[i].clamp(max=score), x)
    assert [grad.tolist() for grad in torch.autograd.grad(result.sum(), (x, y))] == [[1] * 12, [2] * 12]


def test_rows():
    def function(x, r):
        first, *_, last = r
        return first * last + r[1:4].sum() + (2 * r)[-2] + r[..., -1] + sum(r * ROWS[3]) + (r * r[:1]).sum()

    check(function, ROWS)


def test_nested_lookups_and_their_gradient():
    table, buckets = ROWS.clone().requires_grad_(), N % 5

    def lookups(i):
        return (
            table[buckets[buckets[i]], buckets[i]] + table[i][buckets[0]] + table[:, 2][i] + table[..., 1][i]
        )

    actual = scores_under(lambda score, b, h, i, j: score * lookups(i))
    expected = X * torch.stack([lookups(torch.tensor(i)) for i in range(12)])
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(gradients(actual, [table]), gradients(expected, [table]))


def test_a_negative_index_counts_from_the_end():
    assert torch.equal(
        scores_under(lambda score, b, h, i, j: Y[i - 12] + ROWS[-1 - i, -2]), Y + ROWS.flip(0)[:, -2]
    )


@pytest.mark.parametrize("index", [12, -13, 2**31, 2**32 + 1, -(2**40)])
def test_a_lookup_out_of_range_gives_nan_or_zero(index):
    def at(i):
        return torch.where(i == 4, index, i)

    wrong = torch.arange(12) == 4
    floats = scores_under(lambda score, b, h, i, j: Y[at(i)])
    torch.testing.assert_close(floats, Y.masked_fill(wrong, math.nan), equal_nan=True)
    assert torch.equal(scores_under(lambda score, b, h, i, j: N[at(i)]), N.masked_fill(wrong, 0).float())
    assert torch.equal(visible_under(lambda b, h, i, j: (N != 0)[at(i)]), ~wrong)


def test_each_axis_has_its_own_range():
    assert scores_under(lambda score, b, h, i, j: ROWS[0, i]).isnan().tolist() == [False] * 5 + [True] * 7
    assert scores_under(lambda score, b, h, i, j: Y[:0][i]).isnan().all()


FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
OTHER_DTYPES = [
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.uint32,
    torch.float8_e5m2,
]
LAYOUTS = {
    "plain": same,
    "transposed": lambda t: t.mT.contiguous().mT,
    "gaps": lambda t: t.repeat_interleave(3, 1)[:, 1::3],
    "expanded": lambda t: t[:, :1].expand(12, 5),
}


@pytest.mark.parametrize("dtype", FLOATS + OTHER_DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_captured_dtypes_and_strides(dtype, layout):
    leaf = (ROWS.abs() * 3).floor().to(dtype).requires_grad_(dtype in FLOATS)
    table, i = LAYOUTS[layout](leaf), torch.arange(12)
    actual = scores_under(lambda score, b, h, i, j: score + table[i, i % 5])
    expected = X + table.float()[i, i % 5]
    assert torch.equal(actual, expected)
    if dtype in FLOATS:
        actual, expected = (torch.autograd.grad(y, leaf, Y, retain_graph=True) for y in (actual, expected))
        torch.testing.assert_close(actual, expected)


def test_a_negated_view_is_read_with_its_sign():
    table = torch.complex(X, Y).conj().imag
    assert table.is_neg()
    assert torch.equal(scores_under(lambda score, b, h, i, j: table[i]), -Y)


def test_a_tensor_that_the_result_ignores_gets_zeros():
    unused, compared, scale = (t.clone().requires_grad_() for t in (Y, Y, torch.tensor(2.0)))
    result = scores_under(lambda score, b, h, i, j: (unused[i], score * scale + (compared[i] > 0))[1])
    grads = torch.autograd.grad(result.sum(), (unused, compared, scale))
    torch.testing.assert_close(grads, (torch.zeros(12), torch.zeros(12), X.sum()))


def test_a_mask_function_passes_no_gradient():
    limits, q = Y.clone().requires_grad_(), torch.ones(1, 12, 1, 1)
    assert not foveal.attention(q, q, q, mask_mod=lambda b, h, i, j: limits[j] > 0).requires_grad


def test_constant_results():
    assert torch.equal(scores_under(lambda *_: 1.5), torch.full((12,), 1.5))
    assert visible_under(lambda *_: True).all()
    assert not visible_under(lambda *_: torch.tensor(False)).any()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


LEARNED = Y.clone().requires_grad_()
REFUSALS = [
    (lambda s, i: torch.lgamma(s), "it calls lgamma, which is not supported"),
    (lambda s, i: s.digamma(), "it uses digamma, which is not supported"),
    (lambda s, i: s.add_(1), "it uses add_"),
    (lambda s, i: torch.rand_like(s), "it calls rand_like"),
    (lambda s, i: torch.ops.aten.erfc(s), "it calls torch.ops.aten.erfc"),
    (lambda s, i: F.relu(s, inplace=True), "in place"),
    (lambda s, i: s if i > 0 else -s, "it branches on a traced value.*torch.where"),
    (lambda s, i: i > 0 and i < 5, "it branches"),
    (lambda s, i: 0 < i < 5, "it branches"),
    (lambda s, i: max(s, 0), "it branches"),
    (lambda s, i: s * (i in {0, 1}), "in a set or a dict"),
    (lambda s, i: math.exp(s), "as a Python number"),
    (lambda s, i: s.item(), "as a Python number"),
    (lambda s, i: [1.0, 2.0][i], "list indices"),
    (lambda s, i: s + "1", "it computes with a str"),
    (lambda s, i: s & 1, "bitwise operation 'and' to a float"),
    (lambda s, i: torch.where(i, s, s), "not bool"),
    (lambda s, i: torch.stack([s, s]).sum(), "in a list"),
    (lambda s, i: s.to(torch.int8), "converts a value to torch.int8"),
    (lambda s, i: s.type("torch.LongTensor"), "converts a value to torch.LongTensor"),
    (lambda s, i: s.div(2, rounding_mode="up"), "rounding_mode='up'"),
    (lambda s, i: s.new_ones((2,)), r"a tensor of shape \(2,\)"),
    (lambda s, i: s + ROWS, r"a tensor of shape \[12, 5\]"),
    (lambda s, i: ROWS[i] + Y, r"rows of lengths \[5, 12\]"),
    (lambda s, i: ROWS[i].max(0), "asks max for indices"),
    (lambda s, i: ROWS[i].unsqueeze(0), "a second axis"),
    (lambda s, i: (ROWS[i] * 2)[i], "indexes a computed row"),
    (lambda s, i: ROWS[i, 5], "entry 5 of an axis of size 5"),
    (lambda s, i: ROWS[i, i:], "slices a tensor at a computed position"),
    (lambda s, i: Y[i, i], "2 indices to a tensor with 1 axes"),
    (lambda s, i: Y[s], "other than one integer"),
    (lambda s, i: Y[i > 0], "other than one integer"),
    (lambda s, i: Y.cfloat()[i], "the dtype torch.complex64"),
    (lambda s, i: torch.no_grad()(torch.tanh)(s), r"torch.no_grad\(\).*detach"),
    (lambda s, i: s + torch.no_grad()(LEARNED.__getitem__)(i), r"torch.no_grad\(\).*detach"),
]


@pytest.mark.parametrize(("function", "message"), REFUSALS, ids=range(len(REFUSALS)))
def test_a_refusal_names_its_cause_and_the_users_line(function, message):
    with pytest.raises(TypeError, match=f"^score_mod cannot be traced: .*{message}") as refusal:
        scores_under(lambda score, b, h, i, j: function(score, i))
    (text,), number = inspect.getsourcelines(function)
    assert f"{__file__}, line {number}: {text.strip()}" in str(refusal.value)


def test_a_backward_of_the_users_own_is_refused():
    with pytest.raises(TypeError, match=r"torch.autograd.Function.*\n.*return x.clone"):
        scores_under(lambda score, b, h, i, j: Reversed.apply(score))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda b, h, i, j: i - j, "mask_mod cannot be traced: it returns a number; return a bool"),
        (lambda b, h, i, j: ROWS[i] > 0, "it returns a whole row"),
        (lambda b, h, i, j: None, "it returns nothing"),
        (lambda score, b, h, i, j: i > j, "mask_mod cannot be traced: .*missing 1 required"),
        (torch.ones(12, 1, dtype=torch.bool), "mask_mod has type Tensor; it must be a function"),
    ],
)
def test_bad_mask_functions(function, message):
    with pytest.raises(TypeError, match=message):
        visible_under(function)


@pytest.mark.parametrize("use", [lambda old, i: old, lambda old, i: i + old, lambda old, i: ROWS[i, old]])
def test_a_value_kept_from_another_call_is_refused(use):
    kept = []

    def score_mod(score, b, h, i, j):
        kept.append(i % 5)
        return use(kept[0], i)

    scores_under(score_mod)
    with pytest.raises(TypeError, match="kept from another call"):
        scores_under(score_mod)


def test_the_most_tensors():
    most = _native.max_captured_tensors
    tables = [(Y * n).requires_grad_() for n in range(most + 1)]
    result = scores_under(lambda score, b, h, i, j: sum(n * t[i] + t[j] for n, t in enumerate(tables[:most])))
    for n, grad in enumerate(torch.autograd.grad(result.sum(), tables[:most])):
        assert grad.tolist() == [n + 12] + [n] * 11
    with pytest.raises(ValueError, match=f"score_mod captures {most + 1} tensors, but .* at most {most}"):
        scores_under(lambda score, b, h, i, j: sum(t[i] for t in tables))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda score, b, h, i, j: score + Y.to("meta")[i], "a captured tensor is .* on meta"),
        (lambda score, b, h, i, j: score + Y.to_sparse()[i], "a captured tensor has layout torch.sparse_coo"),
        (lambda score, b, h, i, j: score + i % 2**64, "18446744073709551616.*64 bits"),
        (lambda score, b, h, i, j: (i > 0) - (j > 0), "score_mod.*sub needs a number"),
        (lambda score, b, h, i, j: sum([score] * 3000), "score_mod.*at most 2048 operations"),
    ],
)
def test_what_the_core_cannot_take(function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        scores_under(function)


def test_a_call_sees_the_present_closure():
    slope, table = 2.0, Y.clone()

    def score_mod(score, b, h, i, j):
        return slope * table[i]

    assert torch.equal(scores_under(score_mod), 2 * Y)
    slope = 3
    assert torch.equal(scores_under(score_mod), 3 * Y)
    table.neg_()
    assert torch.equal(scores_under(score_mod), -3 * Y)
    table = X
    assert torch.equal(scores_under(score_mod), 3 * X)


def test_the_backward_uses_the_forwards_numbers_and_notices_a_changed_tensor():
    slope, table, x = 2.0, Y.clone(), X.clone().requires_grad_()
    result = scores_under(lambda score, b, h, i, j: slope * table[i] * score, x).sum()
    slope = 5.0
    torch.testing.assert_close(torch.autograd.grad(result, x, retain_graph=True)[0], 2 * Y)
    table.neg_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.backward()


def kernels_for(length, cap, reach, flag, activation=torch.tanh):
    table, documents = torch.zeros(2, 2 * reach + 1, requires_grad=True), torch.arange(length) // reach
    case = CPU.but(dtype=torch.float16, head_size=64).case((1, length), (1, length))
    needs = Needs([80, 90])
    with needs.listening():
        foveal.attention(
            *case.inputs,
            score_mod=lambda s, b, h, i, j: cap * activation(s) + table[h, (j - i).clamp(-reach, reach)],
            mask_mod=lambda b, h, i, j: (documents[i] == documents[j]) & (i // reach >= j % reach) | flag,
        ).sum().backward()
    assert not needs.refusals
    return needs.sources


def test_new_numbers_sizes_and_lengths_need_no_new_kernel():
    first = kernels_for(300, 1.0, 1, False)
    assert kernels_for(333, 30.5, 64, True) == kernels_for(290, 0.0, 7, False) == first
    assert kernels_for(300, 1.0, 1, False, torch.sin) != first
