"""`install` for DeepSpeed and cuEquivariance, under OpenFold3's unedited triangle attention."""

import importlib.util
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

UNDER_OPENFOLD = """
import unittest.mock

import torch

import foveal.compat
import openfold3.core.kernels.cueq_utils as cueq_utils

foveal.compat.install("deepspeed")
foveal.compat.install("cuequivariance")
# OpenFold3 would not try cuEquivariance on a machine with no GPU.
cueq_utils.is_cuequivariance_available = cueq_utils.is_cuequivariance_installed

from cuequivariance_torch import triangle_multiplicative_update
from foveal._attention import _eager
from openfold3.core.model.layers.triangular_attention import TriangleAttention

torch.manual_seed(0)
layer = TriangleAttention(c_in=16, c_hidden=16, no_heads=2)
for parameter in layer.parameters():
    torch.nn.init.normal_(parameter, std=0.3)
pairs, seed = torch.randn(2, 2, 24, 24, 16)
tokens = torch.arange(24) < torch.tensor([[24], [19]])
mask = (tokens[:, :, None] & tokens[:, None]).float()


def both_passes(dtype, calls, **switch):
    layer.to(dtype)
    with unittest.mock.patch.object(_eager, "attention", wraps=_eager.attention) as spy:
        out = layer(pairs.to(dtype), mask.to(dtype), **switch) * mask[..., None]
    assert spy.call_count == calls
    return out, *torch.autograd.grad(out, list(layer.parameters()), seed)


plain = both_passes(torch.bfloat16, 0)
ours = both_passes(torch.bfloat16, 1, use_deepspeed_evo_attention=True)
exact = both_passes(torch.float32, 0)
for result, yardstick, expected in zip(ours, plain, exact, strict=True):
    assert (result - expected).norm() <= 2 * (yardstick - expected).norm()
ours = both_passes(torch.float32, 1, use_cueq_triangle_kernels=True)
torch.testing.assert_close(ours, exact, atol=1e-4, rtol=1e-4)
"""

WITHOUT_THE_ORIGINALS = """
import importlib.machinery
import importlib.util
import sys

import foveal.compat


class Finder(importlib.machinery.PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name.startswith(("deepspeed", "cuequivariance")) else super().find_spec(name, path)


sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder)] = Finder
for name in 2 * ["deepspeed", "cuequivariance"]:
    foveal.compat.install(name)

assert importlib.util.find_spec("deepspeed") and importlib.util.find_spec("deepspeed.ops.deepspeed4science")
import deepspeed
import cuequivariance_torch
from cuequivariance_ops_torch.triangle_attention import CUEQ_TRIATTN_FALLBACK_THRESHOLD
from cuequivariance_torch.primitives.triangle import triangle_attention
from deepspeed.ops.deepspeed4science import DS4Sci_EvoformerAttention
from deepspeed.ops.deepspeed4science.evoformer_attn import _attention

assert not deepspeed.comm.comm.is_initialized() and not deepspeed.checkpointing.is_configured()
assert DS4Sci_EvoformerAttention.__module__ == _attention.__module__ == "foveal.compat.deepspeed"
assert cuequivariance_torch.triangle_attention is triangle_attention
assert (triangle_attention.__module__, CUEQ_TRIATTN_FALLBACK_THRESHOLD) == ("foveal.compat.cuequivariance", 0)
"""


def run(script):
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def test_triangle_attention_matches_the_models_own():
    for client in ("openfold3", "deepspeed", "cuequivariance_torch"):
        if not importlib.util.find_spec(client):
            pytest.skip(f"{client} is not installed")
    run(UNDER_OPENFOLD)


def test_the_imports_work_without_the_originals():
    run(WITHOUT_THE_ORIGINALS)
