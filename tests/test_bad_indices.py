"""Index tensors are not trusted. The CPU and FOVEAL_CHECK=1 name the fault; else a GPU stays in bounds."""

import random

import pytest
import torch

import foveal
from support.accuracy import Expected
from support.backends import each_gpu_backward, gpu_only
from support.cases import GRADIENTS, check, run
from support.explicit import both_passes, workspace_bytes
from support.features import D64, DENSE, column_mask, dense_mask, normal, on_kernels
from support.strides import Guarded

CUTS = [0, 20, 50, 90]
PACKED = ((90,), (90,), {"cu_seqlens_q": CUTS, "cu_seqlens_k": CUTS})
PADDED = ((3, 40), (3, 50), {})


@pytest.fixture
def _checked(monkeypatch, backend):
    if backend.is_gpu:
        monkeypatch.setenv("FOVEAL_CHECK", "1")


def shared_keys(backend):
    cuts = {"cu_seqlens_q": [0, 140, 200], "cu_seqlens_k": [0, 100, 300], "seqlens_k": [150, 200]}
    return backend.case((200,), (300,), **cuts)


@pytest.mark.usefixtures("_checked")
@pytest.mark.parametrize(
    ("layout", "fault", "message"),
    [
        (PACKED, {"cu_seqlens_q": [0, 20, 50, 91]}, r"cu_seqlens_q\[3\] is 91.* 90"),
        (PACKED, {"cu_seqlens_k": [-1, 20, 50, 90]}, r"cu_seqlens_k\[0\] is -1"),
        (PACKED, {"cu_seqlens_q": [0, 50, 20, 90]}, r"cu_seqlens_q\[2\] is 20.*decrease"),
        (PACKED, {"cu_seqlens_k": [0, 50, 20, 90]}, r"cu_seqlens_k\[2\] is 20.*decrease"),
        (PACKED, {"seqlens_q": [21, 30, 40]}, r"seqlens_q.*overlap"),
        (PACKED, {"seqlens_k": [20, 30, 41]}, r"seqlens_k\[2\] is 41.* 40"),
        (PACKED, {"starts_k": [0, 31, 0]}, r"starts_k\[1\] is 31.* 30"),
        (PADDED, {"seqlens_q": [40, 41, 0]}, r"seqlens_q\[1\] is 41.* 40"),
        (PADDED, {"seqlens_k": [50, 0, -3]}, r"seqlens_k\[2\] is -3"),
        (PADDED, {"starts_k": [-1, 0, 0]}, r"starts_k\[0\] is -1"),
        (PADDED, {"starts_k": [0, 10, 0], "seqlens_k": [50, 41, 50]}, r"seqlens_k\[1\] is 41.* 40"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_faults_are_named(backend, layout, fault, message):
    query_rows, key_rows, indices = layout
    case = backend.case(query_rows, key_rows, **indices | fault)
    with pytest.raises(ValueError, match=message):
        foveal.attention(*case.inputs, **case.options)


@pytest.mark.usefixtures("_checked")
def test_int64_indices_are_not_truncated(backend):
    case = backend.case((2, 40), (2, 50), seqlens_k=backend.indices([50, 2**32 + 5], torch.int64))
    with pytest.raises(ValueError, match=rf"seqlens_k\[1\] is {2**32 + 5}"):
        foveal.attention(*case.inputs, **case.options)


@pytest.mark.usefixtures("_checked")
def test_good_indices_pass_the_check(backend):
    lengths = backend.indices([50, 999, 0, -999, 7], torch.int64)[::2]
    check(backend.case((90,), (3, 50), cu_seqlens_q=CUTS, seqlens_k=lengths, starts_k=[0, 50, 43]))


@pytest.mark.usefixtures("_checked")
def test_backward_through_shared_keys_is_refused(backend):
    check(shared_keys(backend), backward=False)
    with pytest.raises(ValueError, match=r"cu_seqlens_k and seqlens_k.*overlap"):
        run(shared_keys(backend))


@pytest.mark.usefixtures("_checked")
@pytest.mark.parametrize("name", ["mask", "bias", "column_mask"])
def test_a_packed_sequence_longer_than_its_mask_or_bias_is_named(backend, name):
    make = {"mask": dense_mask, "bias": lambda case: normal(case, "QK"), "column_mask": column_mask}[name]
    option = make(backend.case((2, 60), (2, 39)))
    case = backend.packed([20, 30], [40, 9], **{name: option})
    with pytest.raises(ValueError, match=rf"{name} covers 39 .* 40 .*sequence 0"):
        foveal.attention(*case.inputs, **case.options)


@on_kernels(DENSE, cpu=[], where=lambda backend: backend == D64)
def test_unchecked_packed_sequences_stop_at_the_end_of_the_mask(backend):
    case = backend.packed([300, 70], [90, 400], mask=dense_mask(backend.case((2, 140), (2, 200))))
    cut = case.but(seqlens_q=backend.indices([140, 70]), seqlens_k=backend.indices([90, 200]))
    Expected(cut).check(run(case))


@each_gpu_backward
@pytest.mark.parametrize("long", [False, True], ids=["short", "long"])
def test_unchecked_backward_through_shared_keys_gives_nan(backend, long):
    case = shared_keys(backend).lengthened() if long else shared_keys(backend)
    grads = tuple(torch.zeros_like(tensor) for tensor in case.inputs)
    results = both_passes(case, grads=grads)
    for name in GRADIENTS:
        assert results[name].isnan().all(), name


@each_gpu_backward
def test_unchecked_overlapping_queries_give_nan(backend):
    case = backend.case((1024,), (3, 50), cu_seqlens_q=[0, 1024, 0, 1024])
    for name, result in run(case).items():
        assert result.isnan().all(), name


@each_gpu_backward
def test_unchecked_lengths_stop_at_the_end_of_the_tensor(backend):
    def case(**indices):
        wide = {name: backend.indices(values, torch.int64) for name, values in indices.items()}
        return backend.case((4, 300), (4, 200), causal=True, **wide)

    wild = case(
        seqlens_q=[301, -1, 2**40, 70], seqlens_k=[2**32 + 5, 9, -(2**40), 201], starts_k=[0, 0, 0, 50]
    )
    tame = case(seqlens_q=[300, 0, 300, 70], seqlens_k=[200, 9, 0, 150], starts_k=[0, 0, 0, 50])
    Expected(tame).check(run(wild))


@gpu_only
def test_the_check_is_read_on_each_call(backend, monkeypatch):
    case = backend.case((2, 40), (2, 50), seqlens_k=[50, 51])
    run(case)
    monkeypatch.setenv("FOVEAL_CHECK", "1")
    with pytest.raises(ValueError, match="seqlens_k"):
        run(case)
    monkeypatch.delenv("FOVEAL_CHECK")
    run(case)


@each_gpu_backward
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=["int32", "int64"])
@pytest.mark.parametrize("packed", ["", "q", "k", "qk"])
@pytest.mark.one_gpu_case_in(2)
def test_garbage_indices_touch_nothing_outside_the_tensors(backend, packed, dtype):
    batch, rows = 4, 1300
    draw = random.Random(packed)
    extremes = [torch.iinfo(dtype).min, torch.iinfo(dtype).max, -1, 0, rows, rows + 1, 2**30]

    def garbage(count):
        values = [
            draw.choice(extremes) if draw.random() < 0.4 else draw.randrange(rows) for _ in range(count)
        ]
        return backend.indices(values, dtype)

    shapes = [(rows,) if side in packed else (batch, rows) for side in "qk"]
    clean = backend.case(*shapes, heads=(4, 2))
    # A read outside an input would bring NaN into the output.
    clean = clean.but(**{name: Guarded(getattr(clean, name), torch.nan).tensor for name in ("q", "k", "v")})
    for trial in range(12):
        indices = {f"cu_seqlens_{side}": garbage(batch + 1) for side in packed}
        indices |= {
            name: garbage(batch)
            for name in ("seqlens_q", "seqlens_k", "starts_k", "align")
            if draw.random() < 0.6
        }
        case = clean.but(causal=trial % 2 == 0, **indices)
        templates = dict(zip(("out", *GRADIENTS), (case.grad_out, *case.inputs), strict=True))
        buffers = {name: Guarded(torch.zeros_like(tensor), 7) for name, tensor in templates.items()}
        scratch = torch.zeros(workspace_bytes(case), dtype=torch.uint8, device=backend.device)
        buffers["workspace"] = Guarded(scratch, 0xA5)
        out, *grads, workspace = (buffer.tensor for buffer in buffers.values())
        both_passes(case, out=out, grads=tuple(grads), workspace=workspace)
        assert [name for name, buffer in buffers.items() if not buffer.intact()] == [], case
        assert out.isfinite().all() or ("q" in packed and out.isnan().all()), case
    check(backend.packed([140, 9], [70, 200]))
