"""examples/triangle_attention.py computes triangle attention, and its own check works."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import foveal
from support.backends import CPU, on
from support.evoformer import USUAL


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(
        **runpy.run_path(str(Path(__file__).parents[2] / "examples/triangle_attention.py"))
    )


@pytest.mark.parametrize(
    ("ending_node", "key_edge", "bias_edge"),
    [(False, "ik", "jk"), (True, "kj", "ki")],
    ids=["starting-node", "ending-node"],
)
def test_each_node_follows_its_formula(example, ending_node, key_edge, bias_edge):
    torch.manual_seed(0)
    layer = example.TriangleAttention(12, 2, 4, ending_node=ending_node)
    pair, mask = torch.randn(2, 7, 7, 12), (torch.rand(2, 7, 7) < 0.7) | torch.eye(7, dtype=torch.bool)

    x, ones = layer.norm(pair), torch.ones(7, 7, 7)
    q, k, v = layer.to_qkv(x).unflatten(-1, (3, 2, 4)).unbind(-3)
    scores = torch.einsum(f"bijhd,b{key_edge}hd->bijhk", q, k) / 2
    scores += torch.einsum(f"b{bias_edge}h,ijk->bijhk", layer.to_bias(x), ones)
    weights = scores.exp() * torch.einsum(f"b{key_edge},ijk->bijk", mask.float(), ones)[:, :, :, None]
    out = torch.einsum(f"bijhk,b{key_edge}hd->bijhd", weights / weights.sum(-1, keepdim=True), v)
    torch.testing.assert_close(layer(pair, mask), layer.to_out(layer.to_gate(x).sigmoid() * out.flatten(-2)))


@on(CPU, USUAL.on("sm90"))
def test_a_small_run_passes_its_check(backend, example, capsys):
    example.main(["--length", "21", "--device", str(backend.device)])
    assert [line.split(":")[0].strip() for line in capsys.readouterr().out.splitlines()[1:]] == [
        "plain PyTorch",
        "foveal",
    ]


def test_the_check_notices_a_mask_that_is_ignored(example, monkeypatch):
    attend = foveal.evoformer_attention
    monkeypatch.setattr(foveal, "evoformer_attention", lambda q, k, v, biases: attend(q, k, v, biases[1]))
    with pytest.raises(SystemExit, match="further from float32"):
        example.main(["--length", "21", "--device", "cpu"])
