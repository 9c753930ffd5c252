"""Masks as text."""

from collections.abc import Iterable

from foveal.masks._arguments import check_count


def block_for_picture(queries: int, keys: int, size: int, **choices: tuple[int, int]) -> int:
    """The side of the square that one symbol stands for. Each choice is an index, and how many there are."""
    check_count("size", size, least=1)
    for name, (index, count) in choices.items():
        check_count(name, index)
        if index >= count:
            raise ValueError(f"{name} must be less than {count} for this mask, not {index}")
    return max(-(-max(queries, keys) // size), 1)


def draw(rows: Iterable[Iterable[tuple[object, object]]]) -> str:
    """Each square is whether all of its pairs are visible, and whether any is."""
    return "\n".join(" ".join("#" if every else "+" if some else "." for every, some in row) for row in rows)
