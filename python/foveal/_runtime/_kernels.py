"""Compiles GPU kernels ahead of their first launch. Needs neither a GPU nor torch."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from foveal import _native


class Kernel(NamedTuple):
    entry: str
    source: str
    log: str


def compile_all(sources: Iterable[tuple[str, str]], capability: int) -> list[Kernel]:
    """`sources` are pairs of an entry and its text. They are compiled side by side, into the kernel cache."""

    def compile_one(source: tuple[str, str]) -> Kernel:
        entry, text = source
        return Kernel(entry, text, _native.compile(entry, text, capability))

    with ThreadPoolExecutor() as pool:
        return list(pool.map(compile_one, sources))
