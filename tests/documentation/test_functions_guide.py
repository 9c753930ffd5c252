"""docs/functions.md shows what the code prints, and names the operations that functions may use."""

import doctest
import io
import re
from pathlib import Path

from foveal._functions._operations import _ALIASES, OPERATIONS

PAGE = Path(__file__).parents[2] / "docs/functions.md"


def test_the_page_shows_what_the_code_prints():
    examples = doctest.DocTestParser().get_doctest(
        PAGE.read_text().replace("```", "\n"), {}, PAGE.name, None, 0
    )
    report = io.StringIO()
    results = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples, out=report.write)
    assert results.attempted and not results.failed, report.getvalue()


def test_the_page_names_every_operation():
    named = set(re.findall(r"`(\w+)`", PAGE.read_text()))
    # PyTorch calls logsigmoid by another name inside.
    exempt = {*_ALIASES, "log_sigmoid"}
    assert [name for name in OPERATIONS if not name.startswith("__") and name not in named | exempt] == []
