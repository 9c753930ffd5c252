"""Sliding-tile attention for video: each 3-D tile of tokens sees a window of tiles around it.

    python examples/sliding_tiles.py
    python examples/sliding_tiles.py --video 24 48 80 --tile 4 8 8    # 92,160 tokens, for a GPU

A window that slides token by token cuts through nearly every block of the score matrix that it meets. Here
the tokens are put in order tile by tile, and the window slides by whole tiles, so each block is hidden or
wholly visible. Heads have different windows. The mask is built both from lists and from a function, and the
two results are compared.
"""

import argparse
import math
from collections.abc import Sequence

import torch
from torch import Tensor

import foveal
from foveal import masks

# Frames, rows and columns.
Sizes = Sequence[int]

# Each head's window, in tiles: two cubes, a wide patch of the same frames, and one place over time.
WINDOWS = (3, 3, 3), (3, 3, 3), (1, 5, 5), (7, 1, 1)
HEAD_SIZE = 64


def to_tiles(x: Tensor, tile: Sizes) -> Tensor:
    """[batch, frames, rows, columns, heads, size] to [batch, tokens, heads, size], one tile after another."""
    for axis in 3, 2, 1:
        x = x.unflatten(axis, (-1, tile[axis - 1]))
    return x.permute(0, 1, 3, 5, 2, 4, 6, 7, 8).flatten(1, 6)


def from_tiles(x: Tensor, grid: Sizes, tile: Sizes) -> Tensor:
    """Undoes `to_tiles`. `grid` counts the tiles along each axis."""
    x = x.unflatten(1, (*grid, *tile)).permute(0, 1, 4, 2, 5, 3, 6, 7, 8)
    return x.flatten(5, 6).flatten(3, 4).flatten(1, 2)


def coordinates(tile_number: Tensor, grid: Sizes) -> tuple[Tensor, Tensor, Tensor]:
    return tile_number // (grid[1] * grid[2]), tile_number // grid[2] % grid[1], tile_number % grid[2]


def window_start(place: Tensor, width: Tensor, tiles: int) -> Tensor:
    """A window stops at the video's edge, so that every tile sees equally many."""
    return torch.minimum(place - width // 2, tiles - width).clamp(min=0)


def mask_from_lists(windows: Tensor, grid: Sizes, tile_tokens: int) -> masks.BlockMask:
    """`windows` is [heads, 3], and none is larger than `grid`."""
    counts = windows.prod(1, keepdim=True)
    widths = windows.T[:, :, None, None]
    places = coordinates(torch.arange(math.prod(grid), device=windows.device)[:, None], grid)
    steps = coordinates(torch.arange(int(counts.max()), device=windows.device), widths)
    frame, row, column = (
        window_start(place, width, tiles) + step
        for place, width, tiles, step in zip(places, widths, grid, steps, strict=True)
    )
    # [heads, tiles, n]. A head with a smaller window uses only the start of its lists.
    indices = (frame * grid[1] + row) * grid[2] + column
    return masks.blocks(indices[None], tile_tokens, counts=counts.expand(indices.shape[:2])[None])


def mask_from_function(windows: Tensor, grid: Sizes, tile_tokens: int) -> masks.BlockMask:
    def in_window(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        query, key = coordinates(i // tile_tokens, grid), coordinates(j // tile_tokens, grid)
        inside = []
        for axis in range(3):
            start = window_start(query[axis], windows[h, axis], grid[axis])
            inside.append((start <= key[axis]) & (key[axis] < start + windows[h, axis]))
        return inside[0] & inside[1] & inside[2]

    tokens = math.prod(grid) * tile_tokens
    return masks.from_function(in_window, tokens, heads=len(windows), block_size=tile_tokens)


def attend(q: Tensor, k: Tensor, v: Tensor, tile: Sizes, mask: masks.BlockMask) -> Tensor:
    """Takes and returns [batch, frames, rows, columns, heads, size]. A model would reorder only once."""
    grid = [size // side for size, side in zip(q.shape[1:4], tile, strict=True)]
    out = foveal.attention(*(to_tiles(x, tile) for x in (q, k, v)), block_mask=mask)
    return from_tiles(out, grid, tile)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    sizes = {"type": int, "nargs": 3, "metavar": ("FRAMES", "ROWS", "COLUMNS")}
    parser.add_argument("--video", default=[8, 16, 16], help="in tokens", **sizes)
    parser.add_argument("--tile", default=[4, 4, 4], help="a multiple of 64 tokens in all", **sizes)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)
    video, tile, device = options.video, options.tile, torch.device(options.device)
    if min(*video, *tile) < 1 or math.prod(tile) % 64 or any(a % b for a, b in zip(video, tile, strict=True)):
        parser.error("a tile must have a multiple of 64 tokens, and the video must be whole tiles")

    grid = [size // side for size, side in zip(video, tile, strict=True)]
    windows = torch.tensor(WINDOWS).minimum(torch.tensor(grid)).to(device)
    listed, classified = (
        build(windows, grid, math.prod(tile)) for build in (mask_from_lists, mask_from_function)
    )
    print(f"{math.prod(video)} tokens in {math.prod(grid)} tiles, at a density of {classified.density():.1%}")
    print(f"Head 0, whose window is {windows[0].tolist()} tiles:\n{classified.picture()}")

    torch.manual_seed(0)
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    qkv = torch.randn(3, 1, *video, len(windows), HEAD_SIZE, device=device, dtype=dtype, requires_grad=True)
    outs = [attend(*qkv, tile, mask) for mask in (listed, classified)]
    upstream = torch.randn_like(outs[0])
    grads = [torch.autograd.grad(out, qkv, upstream)[0] for out in outs]
    for name, (first, second) in ("outputs", outs), ("gradients", grads):
        difference = ((first - second).float().norm() / first.float().norm()).item()
        print(f"The two masks' {name} differ by {difference:.1e} of their norm")
        # The kernels may sum in another order.
        if not difference <= 8 * torch.finfo(dtype).eps:
            raise SystemExit("The masks disagree.")


if __name__ == "__main__":
    main()
