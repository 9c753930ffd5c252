"""Moves every buffer of every call, workspace included, between bands that must stay as they are.

The bands' bytes are 0xFF, which is NaN in every floating-point type, so a stray read shows in the results.
"""

import contextlib
from operator import itemgetter
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from foveal import _native

BAND_BYTES = 1 << 16
FILL = 0xFF

# Which of the tensors in each function's first argument it may write.
WRITTEN = {
    "forward": itemgetter(slice(3, 7)),
    # The gradients, with those of any captured tensors. Only the residual follows them.
    "backward": itemgetter(slice(8, -1)),
    "softmax": itemgetter(slice(2, 3)),
    "merge": itemgetter(2, 3),
    "quantise": itemgetter(slice(3, 10)),
    "append_kv": itemgetter(0, 1, 13),
}


class Banded:
    def __init__(self, size, device, shift=0):
        self.start = BAND_BYTES + shift
        self.memory = torch.full((self.start + size + BAND_BYTES,), FILL, dtype=torch.uint8, device=device)
        self.inside = self.memory[self.start : self.start + size]

    def assert_intact(self, name):
        assert self.memory[: self.start].eq(FILL).all(), f"written before {name}"
        assert self.memory[-BAND_BYTES:].eq(FILL).all(), f"written after {name}"


class MovedCall:
    """Tensors keep their strides, their alignment, and which of them share memory."""

    def __init__(self):
        self.storages, self.workspaces = {}, []

    def moved(self, tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self.storages:
            original = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
            banded = Banded(len(original), tensor.device)
            banded.inside.copy_(original)
            self.storages[storage.data_ptr()] = original, banded
        _, banded = self.storages[storage.data_ptr()]
        offset = BAND_BYTES // tensor.itemsize + tensor.storage_offset()
        return tensor.new_empty(0).set_(
            banded.memory.untyped_storage(), offset, tensor.shape, tensor.stride()
        )

    def new_workspace(self, q, size):
        # The size has room for aligning, and this start uses all of it up.
        self.workspaces.append(Banded(size, q.device, shift=1))
        return self.workspaces[-1].inside

    def finish(self, results):
        written = {x.untyped_storage().data_ptr() for x in tree_leaves(results) if x is not None}
        for banded in self.workspaces:
            banded.assert_intact("the workspace")
        for address, (original, banded) in self.storages.items():
            banded.assert_intact(f"a tensor of {len(original)} bytes")
            if address in written:
                original.copy_(banded.inside)
            else:
                assert torch.equal(original, banded.inside), "written into an input"


def _guarded(name):
    run = getattr(_native, name)

    def guarded(tensors, *others):
        call = MovedCall()
        moved, others = tree_map_only(torch.Tensor, call.moved, (tensors, list(others)))
        if name in ("forward", "backward"):
            others[2] = call.new_workspace
        if name == "quantise":
            moved = (*moved[:-1], call.new_workspace)
        run(moved, *others)
        call.finish(WRITTEN[name](tensors))

    return guarded


@contextlib.contextmanager
def guard_bands():
    with mock.patch.multiple(_native, **{name: _guarded(name) for name in WRITTEN}):
        yield
