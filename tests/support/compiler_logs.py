"""Reads what ptxas says of a kernel."""

import re

import pytest

# ptxas reports lost asynchrony as mere information.
SERIALISED = re.compile(r"Potential Performance Loss|is injected|\bC75\d\d\b")
SPILLS = re.compile(r"(\d+) bytes spill (?:stores|loads)")


def serialised(log):
    return [line for line in log.splitlines() if SERIALISED.search(line)]


def spilled_bytes(log):
    counts = SPILLS.findall(log)
    assert counts, f"the compiler's log says nothing of spills:\n{log}"
    return sum(map(int, counts))


def fail_for(kernels):
    if kernels:
        pytest.fail("\n".join(f"{kernel.source}\n{kernel.log}" for kernel in kernels), pytrace=False)
