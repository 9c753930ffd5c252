"""The back ends, the kernel variants that tests run on each, and seeded inputs for them.

Each distinct (dtype, head sizes rounded up to 16, output dtype, deterministic, sign of the scale) makes the
GPU compile for some seconds, while lengths, masks and layouts are free. Reuse a variant where possible.
"""

import itertools
import os
from contextlib import contextmanager
from dataclasses import dataclass, replace

import pytest
import torch

from support.cases import Case

GPU_BACKEND = os.environ.get("FOVEAL_TEST_GPU_BACKEND", "sm90")
FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
DTYPE_NAMES = {FP16: "fp16", BF16: "bf16", FP32: "fp32"}


@dataclass(frozen=True)
class Backend:
    """A back end, with the defaults of the cases made for it."""

    name: str
    dtype: torch.dtype
    head_size: int
    value_size: int | None = None
    deterministic: bool = False

    @property
    def is_gpu(self):
        return self.name != "cpu"

    @property
    def device(self):
        return torch.device("cuda", 0) if self.is_gpu else torch.device("cpu")

    def __str__(self):
        sizes = f"d{self.head_size}" + (f"v{self.value_size}" if self.value_size else "")
        return f"{self.name}-{DTYPE_NAMES[self.dtype]}-{sizes}" + "-deterministic" * self.deterministic

    def but(self, **changes):
        return replace(self, **changes)

    def indices(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype).to(self.device)

    def case(self, query_rows, key_rows, heads=(2, 2), *, lse_gradient=False, seed=0, **options):
        """Standard normal inputs. Rows are (B, S), or (total,) when packed. Lists become index tensors."""
        generator = torch.Generator().manual_seed(seed)

        def normal(*shape, dtype=self.dtype):
            return torch.randn(shape, generator=generator).to(dtype).to(self.device, non_blocking=True)

        query_heads, key_heads = heads
        value_size = self.value_size or self.head_size
        options = {
            name: self.indices(value) if isinstance(value, list) else value for name, value in options.items()
        }
        return Case(
            q=normal(*query_rows, query_heads, self.head_size),
            k=normal(*key_rows, key_heads, self.head_size),
            v=normal(*key_rows, key_heads, value_size),
            grad_out=normal(
                *query_rows, query_heads, value_size, dtype=options.get("out_dtype") or self.dtype
            ),
            grad_lse=normal(*query_rows[:-1], query_heads, query_rows[-1], dtype=FP32)
            if lse_gradient
            else None,
            options={"deterministic": self.deterministic} | options,
        )

    def packed(self, query_lengths, key_lengths, heads=(2, 2), **options):
        return self.case(
            (sum(query_lengths),),
            (sum(key_lengths),),
            heads,
            cu_seqlens_q=boundaries(query_lengths),
            cu_seqlens_k=boundaries(key_lengths),
            **options,
        )


def boundaries(lengths):
    return [0, *itertools.accumulate(lengths)]


@contextmanager
def cpu_threads(count):
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


def on(*backends, ids=str):
    """Runs a test on these, through the `backend` fixture."""
    parameters = [
        pytest.param(backend, id=ids(backend), marks=[pytest.mark.gpu] * backend.is_gpu)
        for backend in backends
    ]
    return pytest.mark.parametrize("backend", parameters, indirect=True)


# The defaults have the finest dtype of each back end, in which one wrong key shows most clearly.
CPU = Backend("cpu", FP32, 24)
GPU = Backend(GPU_BACKEND, FP16, 64)

# Tile shapes go by head size, and the deterministic backward has kernels of its own.
GPU_TILINGS = (
    GPU,
    Backend(GPU_BACKEND, BF16, 128),
    Backend(GPU_BACKEND, BF16, 256),
    Backend(GPU_BACKEND, BF16, 64, deterministic=True),
    Backend(GPU_BACKEND, FP16, 128, deterministic=True),
    Backend(GPU_BACKEND, BF16, 256, deterministic=True),
)

cpu_only = on(CPU, ids=lambda backend: backend.name)
gpu_only = on(GPU, ids=lambda backend: backend.name)
each_tiling = on(CPU, *GPU_TILINGS)
each_gpu_backward = on(GPU, GPU_TILINGS[4])
each_backward = on(CPU.but(deterministic=True), GPU, GPU_TILINGS[4])
each_dtype = on(CPU, CPU.but(dtype=FP16), CPU.but(dtype=BF16), GPU, GPU_TILINGS[1])
