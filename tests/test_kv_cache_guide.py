"""The examples in docs/kv-cache.md run."""

import re
from pathlib import Path

import torch

from support.cases import poisoned_allocations


def test_each_example_gives_a_finite_result(backend, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: backend.is_gpu)
    page = (Path(__file__).parents[1] / "docs/kv-cache.md").read_text()
    examples, names = re.findall(r"```python\n(.*?)```", page, re.DOTALL), {}
    assert examples
    for example in examples:
        # A slot that an example reads but has not written then holds NaN.
        with poisoned_allocations():
            exec(example, names)
        assert names["out"].isfinite().all(), example
        assert names["out"].device == backend.device
