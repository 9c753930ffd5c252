"""FlashAttention-2 and xFormers mark an empty row with an LSE of +inf, where foveal has -inf."""

import math

from torch import Tensor


def with_empty_rows_high(lse: Tensor) -> Tensor:
    return lse.detach().nan_to_num(nan=math.nan, posinf=math.inf, neginf=math.inf)


def with_empty_rows_low(lse: Tensor) -> Tensor:
    return lse.detach().nan_to_num(nan=math.nan, posinf=-math.inf, neginf=-math.inf)
