"""Which axes of a call's tensors go by sequence and by head, for code that joins or splits calls.

Each axis is a letter, and the letters line up with a tensor's last axes.

    B, H, K   the sequences, the query heads, the key heads
    b, h, k   the same, but the axis may have size 1 or be missing
    g         any divisor of the query heads
    P         the boundaries of packed sequences, which cannot be cut
    .         any other axis
"""

from foveal._attention._options import TABLE, Options

_SCALES = ("q_scale", "k_scale", "v_scale")


def of_inputs(options: Options) -> tuple[str, str, str]:
    """Those of q, k and v."""
    queries = "B.H." if options.get("cu_seqlens_q") is None else ".H."
    keys = "B.K." if options.get("cu_seqlens_k") is None else ".K."
    if options.get("page_table") is not None:
        keys = "..K."
    return queries, keys, keys


def of_option(name: str, rank: int, options: Options) -> str | None:
    """Those of an option's tensor, which has `rank` axes. Scales for each token lie as their tensor does."""
    if name in _SCALES and rank > 2:
        return of_inputs(options)[_SCALES.index(name)]
    return TABLE[name].axes
