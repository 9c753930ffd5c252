"""A call runs in the caller's CUDA context, and its kernels outlive any context."""

import contextlib
import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cuda.bindings import driver

import foveal
from support.accuracy import Expected
from support.backends import each_gpu_backward, gpu_only
from support.caches import KINDS, cached, on_kinds
from support.cases import FORWARD, differentiate

DELAY_CYCLES = 100_000_000

each_entry = pytest.mark.parametrize("entry", ["context", "stream"])


def new_green_context(sms=16):
    torch.cuda.synchronize()
    return torch.cuda.green_contexts.GreenContext.create(num_sms=sms, device_id=0)


# These are kept, since PyTorch's allocator remembers their streams.
green_context = functools.cache(new_green_context)


def current_context():
    return int(driver.cuCtxGetCurrent()[1])


def stream_of(green):
    stream = green.Stream()
    return torch.cuda.Stream(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    )


@contextlib.contextmanager
def inside(green, entry="context"):
    """By making the context current, with its null stream, or by one of its streams alone."""
    torch.cuda.synchronize()
    with contextlib.ExitStack() as stack:
        if entry == "context":
            green.set_context()
            stack.callback(green.pop_context)
            # Autograd's own thread would stay in the primary context.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        else:
            stack.enter_context(torch.cuda.stream(stream_of(green)))
        stack.callback(torch.cuda.current_stream().synchronize)
        context = current_context()
        yield
        assert current_context() == context


def behind_a_delay(call, *tensors):
    """Negates `tensors` late in the stream, so that a call that runs out of order reads the old values."""
    # The first round loads kernels and fills the allocator, which would outlast the delay.
    for cycles in 0, DELAY_CYCLES:
        torch.cuda.current_stream().synchronize()
        torch.cuda._sleep(cycles)
        for tensor in tensors:
            tensor.neg_()
        results = call()
    return results


def forward(case):
    return dict(zip(FORWARD, foveal.attention(*case.inputs, return_lse=True, **case.options), strict=True))


@each_gpu_backward
@each_entry
@pytest.mark.parametrize("kind", ["dense", "packed"])
def test_both_passes_keep_their_place_in_a_green_contexts_stream(backend, entry, kind):
    """The grids are planned for the whole GPU, so most of their blocks start only when others have ended."""
    if kind == "packed":
        case = backend.packed([900, 0, 277], [950, 9, 300], heads=(16, 4), causal=True)
    else:
        case = backend.case((2, 2048), (2, 2048), heads=(8, 8), causal=True)
    green = green_context(8)
    with inside(green, entry):
        results = behind_a_delay(lambda: differentiate(case), case.q, case.v, case.grad_out)
    Expected(case).check(results)


@on_kinds("padded", "paged", cpu=False)
@each_entry
def test_decoding_in_a_green_context_gives_the_whole_gpus_bits(backend, kind, entry):
    case = KINDS[kind](cached(backend, [1, 70, 3], [3000, 200, 40]))
    green = green_context()
    with inside(green, entry):
        results = behind_a_delay(lambda: forward(case), case.q)
    for name, wanted in forward(case).items():
        assert torch.equal(results[name], wanted)


@pytest.mark.gpu
@each_entry
def test_the_softmaxs_largest_cluster_fits_a_small_green_context(entry):
    scores = torch.randn(3, 262_144, device="cuda").bfloat16()
    green = green_context(8)
    with inside(green, entry):
        weights = behind_a_delay(lambda: foveal.scaled_masked_softmax(scores), scores)
    torch.testing.assert_close(weights.double(), scores.double().softmax(-1), rtol=2**-7, atol=0)


@gpu_only
@each_entry
def test_checked_indices_are_read_in_a_green_contexts_order(backend, entry, monkeypatch):
    monkeypatch.setenv("FOVEAL_CHECK", "1")
    case = backend.case((2, 100), (2, 200), seqlens_k=[150, 70])
    lengths = case.options["seqlens_k"]
    green = green_context()
    with inside(green, entry):
        lengths.neg_()
        torch.cuda._sleep(DELAY_CYCLES)
        lengths.neg_()
        results = forward(case)
    Expected(case).check(results)


@each_gpu_backward
def test_a_graph_is_captured_on_a_new_green_contexts_stream(backend):
    """The kernels are warm, but have never run in this context."""
    case = backend.case((2, 400), (2, 500), heads=(4, 2), causal=True)
    differentiate(case)
    green, graph = green_context(24), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream_of(green)):
        results = differentiate(case)
    case.v.neg_()
    graph.replay()
    torch.cuda.synchronize()
    Expected(case).check(results)


def load_in_a_context_that_ends():
    q, k, v = torch.randn(3, 2, 300, 4, 64, device="cuda").half()
    results = []
    for _ in range(3):
        green = new_green_context()
        with inside(green):
            results.append(foveal.attention(q, k, v, causal=True))
        del green
    wanted = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2).double() for x in (q, k, v)), is_causal=True
    )
    for result in *results, foveal.attention(q, k, v, causal=True):
        torch.testing.assert_close(result.transpose(1, 2).double(), wanted, rtol=0, atol=4e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("loading", ["LAZY", "EAGER"])
@pytest.mark.timeout(180)
def test_kernels_outlive_the_context_that_first_used_them(loading):
    """Only in a new process is a kernel sure not to be loaded yet."""
    result = subprocess.run(
        [sys.executable, "-c", "import pytorch.test_contexts as tests; tests.load_in_a_context_that_ends()"],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"CUDA_MODULE_LOADING": loading},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
