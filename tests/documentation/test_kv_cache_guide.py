"""The examples in docs/kv-cache.md run."""

import re
from pathlib import Path

from support.cases import poisoned_allocations


def test_each_example_gives_a_finite_result(backend):
    page = (Path(__file__).parents[2] / "docs/kv-cache.md").read_text()
    page = page.replace('"cuda" if torch.cuda.is_available() else "cpu"', repr(backend.device.type))
    examples, names = re.findall(r"```python\n(.*?)```", page, re.DOTALL), {}
    assert examples
    for example in examples:
        # A slot that an example reads but has not written then holds NaN.
        with poisoned_allocations():
            exec(example, names)
        assert names["out"].isfinite().all(), example
        assert names["out"].device == backend.device
