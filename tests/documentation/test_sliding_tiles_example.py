"""examples/sliding_tiles.py computes sliding-tile attention, and its own check works."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from support.backends import CPU, GPU, on


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples/sliding_tiles.py")))


@pytest.mark.parametrize("builder", ["mask_from_lists", "mask_from_function"])
def test_each_mask_follows_the_formula_in_the_videos_own_order(example, builder):
    torch.manual_seed(0)
    grid, tile, windows = (
        torch.tensor([3, 2, 4]),
        torch.tensor([2, 8, 4]),
        torch.tensor([[1, 1, 3], [3, 1, 1]]),
    )
    video = (grid * tile).tolist()
    q, k, v = torch.randn(3, 1, *video, 2, 8)
    mask = getattr(example, builder)(windows, grid.tolist(), 64)

    place, reach = torch.cartesian_prod(*map(torch.arange, video)) // tile, windows[:, None] // 2
    centre = place.clamp(reach, grid - 1 - reach)
    visible = ((centre[:, :, None] - place).abs() <= reach[:, None]).all(-1)
    heads_first = (x.flatten(1, 3).transpose(1, 2) for x in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, visible).transpose(1, 2)
    torch.testing.assert_close(example.attend(q, k, v, tile.tolist(), mask), expected.reshape(q.shape))


@on(CPU, GPU, ids=lambda backend: backend.name)
def test_a_run_passes_its_check(backend, example, capsys):
    example.main(["--device", str(backend.device)])
    assert "gradients differ by" in capsys.readouterr().out


def test_the_check_notices_another_window(example, monkeypatch):
    def narrower(windows, *sizes):
        return example.mask_from_function(windows.clamp(max=2), *sizes)

    monkeypatch.setitem(example.main.__globals__, "mask_from_function", narrower)
    with pytest.raises(SystemExit, match="disagree"):
        example.main(["--video", "4", "4", "16", "--device", "cpu"])
