"""Score functions, mask functions and block masks under the rest of PyTorch."""

import io
import operator

import pytest
import torch
import torch.distributed as dist
from test_compile import OperatorCalls
from test_streams import side_stream
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import foveal
from foveal import masks
from foveal._cli._warm import Needs
from foveal.compat import flex
from support import ranks
from support.accuracy import Expected
from support.backends import BF16, CPU, FP16, gpu_only
from support.cases import differentiate

REACH = 8


def compiling(test):
    """One worker takes all of these, since loading the compiler is slow."""
    return pytest.mark.slow(pytest.mark.xdist_group("compiler")(test))


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    yield
    torch.compiler.reset()


def arguments(length=130, backend=CPU, seed=0, batch=2):
    """q, k, v, a learned table, each token's document, and lists of blocks."""
    generator = torch.Generator().manual_seed(seed)
    blocks = -(-length // 64)
    table = torch.randn(4, 2 * REACH + 1, generator=generator)
    documents = (torch.rand(length, generator=generator) < 0.02).cumsum(0)
    lists = torch.randint(-1, blocks, (batch, 2, blocks, 2), generator=generator)
    q, k, v = backend.case((batch, length), (batch, length), (4, 2), seed=seed).inputs
    table, documents, lists = (x.to(backend.device) for x in (table, documents, lists))
    return *(x.requires_grad_() for x in (q, k, v, table)), documents, lists


def relative(table):
    return lambda score, b, h, i, j: 0.5 * score + table[h, (j - i).clamp(-REACH, REACH) + REACH]


def same_document(documents):
    return lambda b, h, i, j: (documents[i] == documents[j]) & ~(i < j)


def through_flex(q, k, v, score_mod, mask):
    tensors = [x.transpose(1, 2) for x in (q, k, v)]
    return flex.flex_attention(*tensors, score_mod, mask, enable_gqa=True).transpose(1, 2)


def function_mask(documents):
    return masks.from_function(same_document(documents), len(documents), block_size=64)


def flex_mask(documents, size=64):
    length = len(documents)
    return flex.create_block_mask(
        same_document(documents), None, None, length, length, documents.device, size
    )


def with_functions(q, k, v, table, documents, lists, **options):
    return foveal.attention(q, k, v, score_mod=relative(table), mask_mod=same_document(documents), **options)


def with_classes(q, k, v, table, documents, lists, **options):
    return foveal.attention(
        q, k, v, score_mod=relative(table), block_mask=function_mask(documents), **options
    )


def with_lists(q, k, v, table, documents, lists, **options):
    return with_functions(q, k, v, table, documents, lists, block_mask=masks.blocks(lists, 64), **options)


def with_flex(q, k, v, table, documents, lists):
    return through_flex(q, k, v, relative(table), flex_mask(documents))


def as_dense(call, table, documents, lists):
    """The options that say the same without functions."""
    position = torch.arange(len(documents), device=table.device)
    i, j, h = position[:, None], position, torch.arange(4, device=table.device)[:, None, None]
    visible = same_document(documents)(0, 0, i, j)
    if call is with_lists:
        visible = visible & (lists[..., None] == j // 64).any(3)[:, :, position // 64].repeat_interleave(2, 1)
    # The table's gradient is a long sum, which PyTorch would round at every step.
    return {"mask": visible, "bias": relative(table.double())(0, 0, h, i, j).float()}


def reference(call, q, k, v, *others):
    return foveal.attention(q, k, v, scale=0.5 * q.shape[-1] ** -0.5, **as_dense(call, *others))


def assert_same(actual, expected, given):
    grad = torch.randn(actual.shape, generator=torch.Generator().manual_seed(1))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, given[:4], grad) for x in (actual, expected)))


def check(attend, call, given):
    assert_same(attend(*given), reference(call, *given), given)


each_call = pytest.mark.parametrize("call", [with_functions, with_classes, with_lists, with_flex])
each_own_call = pytest.mark.parametrize("call", [with_functions, with_classes, with_lists])


@each_call
def test_eager(call):
    check(call, call, arguments())


@compiling
@each_call
def test_dynamic_lengths_compile_once(call):
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    check(compiled, call, arguments(150, batch=5))
    with torch.compiler.set_stance("fail_on_recompile"):
        check(compiled, call, arguments(333, seed=1, batch=3))


@compiling
def test_inductor():
    # Inductor trusts the strides that are declared for the table's gradient.
    q, k, v, table, documents, lists = arguments()
    given = q, k, v, table.detach().T.contiguous().T.requires_grad_(), documents, lists.mT.contiguous().mT
    check(torch.compile(with_lists, fullgraph=True), with_lists, given)


@compiling
@pytest.mark.parametrize("kind", ["classes", "lists", "flex", "flex-odd"])
def test_a_mask_from_outside_the_compiled_code(kind):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def attend(q, k, v, table, mask, mask_mod):
        if "flex" in kind:
            return through_flex(q, k, v, relative(table), mask)
        return foveal.attention(q, k, v, score_mod=relative(table), block_mask=mask, mask_mod=mask_mod)

    def call(q, k, v, table, documents, lists):
        if kind == "lists":
            return attend(q, k, v, table, masks.blocks(lists, 64), same_document(documents))
        mask = (
            function_mask(documents)
            if kind == "classes"
            else flex_mask(documents, 48 if "odd" in kind else 64)
        )
        return attend(q, k, v, table, mask, None)

    # The second length makes the code dynamic, and the third must then reuse it.
    steps = (150, "default"), (150, "fail_on_recompile"), (270, "default"), (333, "fail_on_recompile")
    for seed, (length, stance) in enumerate(steps):
        with torch.compiler.set_stance(stance):
            check(call, with_lists if kind == "lists" else None, arguments(length, seed=seed))


@compiling
def test_a_mask_leaves_compiled_code_and_joins_a_function():
    q, k, v, _, documents, _ = arguments()
    build = torch.compile(function_mask, fullgraph=True, dynamic=True, backend="aot_eager")
    attend = torch.compile(foveal.attention, fullgraph=True, backend="aot_eager")
    actual = attend(q, k, v, block_mask=build(documents), mask_mod=lambda b, h, i, j: j % 3 != 1)
    visible = function_mask(documents).to_dense() & (torch.arange(130) % 3 != 1)
    torch.testing.assert_close(actual, foveal.attention(q, k, v, mask=visible))


@compiling
def test_compiled_code_sees_changed_numbers():
    def call(q, k, v, slope, reach):
        return foveal.attention(
            q, k, v, score_mod=lambda s, b, h, i, j: s * slope, mask_mod=lambda b, h, i, j: i - j <= reach
        )

    q, k, v, *_ = arguments(20)
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    for slope, reach in (0.5, 3), (1.5, 7), (0.25, 2):
        expected = foveal.attention(q, k, v, scale=slope * CPU.head_size**-0.5, window=(reach, None))
        torch.testing.assert_close(compiled(q, k, v, slope, reach), expected)


@compiling
def test_compiled_code_traces_as_eager_code_does():
    def call(q, k, v, table, documents, lists):
        def score_mod(score, b, h, i, j):
            first, second = lists[b, 0, i // 64]
            score += table[0, 0] * score - 2 ** (-h / 2) + (table[h] @ table[j % 4]).tanh()
            score = torch.where((first > second) | (+i <= 5), -score, nn.functional.gelu(score))
            return score.masked_fill(~(documents[j] != 1), 1 / (1 + abs(i - j))) + table[h, :3].amax()

        either = flex.or_masks(lambda b, h, i, j: (j << 1 ^ 3) % 5 == 0, same_document(documents))
        return foveal.attention(q, k, v, score_mod=score_mod, mask_mod=either)

    given = arguments(70)
    assert_same(torch.compile(call, fullgraph=True, backend="aot_eager")(*given), call(*given), given)


@compiling
def test_compiled_operators_with_symbolic_numbers_and_tensors_on_either_side():
    comparisons = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
    arithmetic = [operator.sub, operator.truediv, operator.mod, operator.and_, operator.ior, operator.isub]

    def call(q, k, v, five):
        def score_mod(score, b, h, i, j):
            for number in 3, q.shape[1] // 2, five:
                for weight, function in enumerate(comparisons + arithmetic, 1):
                    score += (function(j + 1, number) * 2 - function(number, j + 1) * 1) / (weight + 9)
            return score

        return foveal.attention(q, k, v, score_mod=score_mod)

    given = *arguments(13)[:3], torch.tensor(5)
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*given), call(*given))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


@compiling
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda s, b, h, i, j: torch.lgamma(s), "it calls lgamma"),
        (lambda s, b, h, i, j: s if i > j else -s, "it branches"),
        (lambda s, b, h, i, j: Reversed.apply(s), "torch.autograd.Function"),
    ],
)
def test_compiled_code_refuses_what_eager_code_does(function, message):
    with pytest.raises(TypeError, match=message):
        torch.compile(foveal.attention, backend="aot_eager")(*arguments(9)[:3], score_mod=function)


@compiling
def test_a_search_among_symbolic_numbers_is_refused():
    @torch.compile(dynamic=True, backend="aot_eager")
    def call(q, k, v):
        return foveal.attention(q, k, v, mask_mod=lambda b, h, i, j: j not in [q.shape[1] - 1])

    with pytest.raises(TypeError, match="it branches"):
        call(*arguments(9)[:3])


class Layer(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, q, k, v, table, documents, lists):
        return self.call(q, k, v, table, documents, lists)


def saved_and_loaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(io.BytesIO(file.getvalue())).module()


@compiling
@each_call
@pytest.mark.parametrize("strict", [False, True])
def test_export(call, strict):
    program = torch.export.export(Layer(call), arguments(), strict=strict)
    check(saved_and_loaded(program), call, arguments(seed=1))


@compiling
def test_export_with_dynamic_lengths():
    def call(q, k, v, table, documents, lists):
        mask = masks.from_function(same_document(documents), q.shape[1], block_size=64)
        return foveal.attention(q, k, v, score_mod=relative(table), block_mask=mask)

    free = torch.export.Dim.DYNAMIC
    shapes = *[{1: free}] * 3, None, {0: free}, {2: free}
    program = torch.export.export(Layer(call), arguments(), dynamic_shapes=shapes)
    check(saved_and_loaded(program), call, arguments(333, seed=1))


@compiling
def test_export_with_a_mask_as_an_input():
    def call(q, k, v, table, mask, lists):
        return foveal.attention(q, k, v, score_mod=relative(table), block_mask=mask)

    def with_mask(given):
        return *given[:4], function_mask(given[4]), given[5]

    # The file holds the example inputs.
    with torch.serialization.safe_globals([masks.BlockMask]):
        loaded = saved_and_loaded(torch.export.export(Layer(call), with_mask(arguments())))
    check(lambda *given: loaded(*with_mask(given)), call, arguments(seed=1))


@compiling
@pytest.mark.parametrize("call", [with_classes, with_lists])
def test_opcheck(call):
    with OperatorCalls() as recorded:
        call(*arguments(70)).sum().backward()
    assert len(recorded.calls) == 2 + (call is with_classes)
    for called, args, kwargs in recorded.calls:
        learns = called is torch.ops.foveal.attention.default
        args = tree_map_only(
            torch.Tensor, lambda x, on=learns: x.detach().requires_grad_(on and x.requires_grad), args
        )
        torch.library.opcheck(called, args, kwargs)


@each_call
def test_func_grad(call):
    given = arguments()
    actual = torch.func.grad(lambda *xs: call(*xs).square().sum(), (0, 1, 2, 3))(*given)
    torch.testing.assert_close(actual, torch.autograd.grad(call(*given).square().sum(), given[:4]))


@each_own_call
@pytest.mark.parametrize("mapped", [(0, 1, 2), (3,), (4, 5), range(6)], ids=str)
def test_vmap_and_gradients_for_each_sample(call, mapped):
    drawn = [arguments(70, seed=seed) for seed in range(3)]
    samples = [[(own if at in mapped else drawn[0])[at] for at in range(6)] for own in drawn]
    dims = tuple(0 if at in mapped else None for at in range(6))
    given = [torch.stack(xs) if at in mapped else xs[0] for at, xs in enumerate(zip(*samples, strict=True))]
    expected = torch.stack([reference(call, *sample) for sample in samples])
    leaves = list({id(x): x for sample in samples for x in sample[:4]}.values())
    actual = torch.vmap(call, dims)(*given)
    torch.testing.assert_close(actual, expected)
    grad = torch.randn(actual.shape, generator=torch.Generator().manual_seed(1))
    torch.testing.assert_close(*(torch.autograd.grad(x, leaves, grad) for x in (actual, expected)))

    grads = torch.func.grad(lambda *xs: call(*xs).square().sum(), (0, 3))
    expected = [torch.stack(each) for each in zip(*[grads(*sample) for sample in samples], strict=True)]
    torch.testing.assert_close(torch.vmap(grads, dims)(*given), expected)


def test_vmap_over_a_learned_tensor_that_only_a_mask_reads():
    q, k, v, table, *_ = arguments(17)

    def call(limits):
        return foveal.attention(q, k, v, mask_mod=lambda b, h, i, j: limits[j] > 0)

    expected = torch.stack([foveal.attention(q, k, v, mask=limits > 0) for limits in table])
    torch.testing.assert_close(torch.vmap(call)(table), expected)


def test_batched_gradients():
    given = arguments(20)
    outs = with_lists(*given), reference(with_lists, *given)
    grads = torch.randn(3, *outs[0].shape, generator=torch.Generator().manual_seed(1))
    torch.testing.assert_close(
        *(torch.autograd.grad(x, given[:4], grads, is_grads_batched=True) for x in outs)
    )


def test_a_tangent_of_a_captured_tensor_is_refused():
    q, k, v, table, documents, lists = arguments(9)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(lambda table: with_functions(q, k, v, table, documents, lists), (table,), (table,))


@each_call
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(call, reentrant):
    given = arguments()
    checkpoint(call, *given, use_reentrant=reentrant).square().sum().backward()
    expected = torch.autograd.grad(call(*given).square().sum(), given[:4])
    torch.testing.assert_close([x.grad for x in given[:4]], expected)


@each_call
def test_autocast_narrows_the_inputs_and_not_what_a_function_captures(call):
    given = arguments()
    with torch.autocast("cpu", BF16):
        actual = call(*given)
    expected = call(*(x.to(BF16) for x in given[:3]), *given[3:])
    assert actual.dtype == BF16
    assert torch.equal(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), given[:4]) for x in (actual, expected)))


@each_own_call
def test_jagged_tensors(call):
    given = q, k, v, table, documents, lists = arguments()
    lengths = 130, 75
    jagged = (torch.nested.as_nested_tensor([x[0], x[1, :75]], layout=torch.jagged) for x in (q, k, v))
    expected = [
        reference(call, *(x[b : b + 1, :n] for x in (q, k, v)), table, documents[:n], lists[b : b + 1])[0]
        for b, n in enumerate(lengths)
    ]
    assert_same(call(*jagged, table, documents, lists).values(), torch.cat(expected), given)


@each_own_call
def test_out(call):
    q, k, v, table, *others = (x.detach() for x in arguments())
    out = torch.empty_like(q)
    assert call(q, k, v, table, *others, out=out) is out
    torch.testing.assert_close(out, reference(call, q, k, v, table, *others))
    with pytest.raises(ValueError, match="out shares memory with a tensor of score_mod"):
        call(q, k, v, out[0, 0], *others, out=out)
    with pytest.raises(ValueError, match="a tensor of score_mod requires grad"):
        call(q, k, v, table.requires_grad_(), *others, out=out)


def test_explain_covers_the_backward_if_only_a_captured_tensor_learns():
    q, k, v, table, documents, lists = (x.detach() for x in arguments())
    options = {"mask_mod": same_document(documents), "block_mask": masks.blocks(lists, 64)}
    frozen = foveal.explain(q, k, v, score_mod=relative(table), **options)
    learning = foveal.explain(q, k, v, score_mod=relative(table.requires_grad_()), **options)
    assert "backward" in learning
    assert "backward" not in frozen
    assert all(name in frozen for name in ("score_mod", "mask_mod", "block_mask"))


@each_call
def test_warm_lists_the_kernels(call):
    needs = Needs([80, 90], any_size=True)
    with needs.listening():
        call(*arguments(backend=CPU.but(dtype=FP16, head_size=64))).sum().backward()
    assert not needs.refusals
    for sources in needs.sources.values():
        entries = {entry for entry, _ in sources}
        assert {"foveal_forward", "foveal_backward_dkdv", "foveal_finish_captured"} <= entries
        assert ("foveal_list_blocks" in entries) == (call in (with_lists, with_flex))
        assert "foveal_classify_function" in entries or call is with_lists


@gpu_only
@pytest.mark.parametrize("call", [with_classes, with_lists])
def test_a_cuda_graph_reads_the_present_tables_and_lists(backend, call):
    given = arguments(300, backend)
    case = backend.case((2, 300), (2, 300), (4, 2), scale=0.5 * backend.head_size**-0.5)

    def attend(q, k, v, **_options):
        return call(q, k, v, given[3].detach(), *given[4:], return_lse=True)

    with torch.cuda.stream(side_stream()):
        differentiate(case, attend)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = differentiate(case, attend)
    for seed in 1, 2:
        for tensor, new in zip(given[3:], arguments(300, backend, seed)[3:], strict=True):
            tensor.detach().copy_(new.detach())
        graph.replay()
        Expected(case.but(**as_dense(call, given[3].detach(), *given[4:]))).check(results)


FUNCTION_OPTIONS = {
    "score_mod": lambda score, b, h, i, j: score,
    "mask_mod": lambda b, h, i, j: i >= j,
    "block_mask": masks.blocks(torch.zeros(1, 1, 1, 1, dtype=torch.int32), 64),
}


@pytest.mark.parametrize("name", FUNCTION_OPTIONS)
@pytest.mark.parametrize("strategy", ["ring", "all_to_all"])
def test_context_parallelism_refuses_them(name, strategy):
    def work(group):
        sharding = foveal.distributed.Sharding(16, strategy=strategy, group=group)
        with pytest.raises(ValueError, match=f"{name} is given, but no strategy"):
            foveal.distributed.attention(
                *arguments(8)[:3], sharding=sharding, **{name: FUNCTION_OPTIONS[name]}
            )

    ranks.Threads().run(2, work)


@pytest.mark.slow
def test_dtensors_refuse_them():
    from torch.distributed.tensor import DTensor, init_device_mesh

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1,))
        plain = arguments(9)
        q, k, v, table = (DTensor.from_local(x, mesh) for x in plain[:4])
        for name, value in FUNCTION_OPTIONS.items():
            with pytest.raises(ValueError, match=f"{name} cannot be applied to DTensors"):
                foveal.attention(q, k, v, **{name: value})
        with pytest.raises(TypeError, match="a tensor of score_mod is a DTensor, but q is not"):
            foveal.attention(*plain[:3], score_mod=relative(table))
    finally:
        dist.destroy_process_group()
