"""Each member of a kernel's Config is declared in a concept, with a comment."""

import re
from pathlib import Path

SOURCES = Path(__file__).parents[2] / "src"
WRITTEN = r'\.(?:number|flag|constant|features|nested|type)\("(\w+)"'
DECLARED = r"^  .*\b(?:Config|Bias)::(\w+)[}>]?;  +// \S"


def names(folder, pattern):
    texts = (path.read_text() for path in (SOURCES / folder).rglob("*.*"))
    return {name for text in texts for name in re.findall(pattern, text, re.MULTILINE)}


def test_the_host_writes_just_the_members_that_kernels_declare():
    written = names("cuda", WRITTEN) | names("cuda", r'"  using (\w+) = NoFunction')
    assert "kTileKeys" in written
    assert written == names("kernels", DECLARED)


def test_kernels_read_only_declared_members():
    assert names("kernels", r"\b(?:Config|Bias)::(\w+)") == names("kernels", DECLARED)
