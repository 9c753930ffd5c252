"""The examples in docs/api.md run, in order."""

import re
from pathlib import Path


def test_the_examples_run():
    page, names = (Path(__file__).parents[2] / "docs/api.md").read_text(), {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
    assert names["out"].isfinite().all()
