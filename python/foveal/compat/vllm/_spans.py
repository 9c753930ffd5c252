"""Spans of a causal prompt, such as images, whose tokens all see each other.

Each span's queries are attended to again, as a sequence of their own whose keys end with the span. That takes
no mask, whose size would go by the longest request of the batch.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import CommonAttentionMetadata

import foveal


@dataclass
class Spans:
    # For each query in a span: its row in the step, and how far it is from the span's first token.
    rows: Tensor
    depths: Tensor
    # For each span: where its queries start in `rows`, its first key, its keys' end and its request's pages.
    cu_seqlens: Tensor
    starts: Tensor
    ends: Tensor
    page_table: Tensor
    longest: int


def scheduled_spans(step: CommonAttentionMetadata) -> Spans | None:
    """The spans that hold queries of this step, cut off at the last cached token."""
    # The host's lengths are exact for prompts, where spans lie.
    bounds, lengths = step.query_start_loc_cpu.tolist(), step.seq_lens_cpu_upper_bound.tolist()
    rows: list[int] = []
    depths: list[int] = []
    cu_seqlens, spans = [0], []
    for request, ranges in step.mm_req_doc_ranges.items():
        length = lengths[request]
        first_query = length - (bounds[request + 1] - bounds[request])
        to_row = bounds[request] - first_query
        for start, last in ranges:
            begin, end = max(start, first_query), min(last + 1, length)
            if begin < end:
                rows += range(begin + to_row, end + to_row)
                depths += range(begin - start, end - start)
                cu_seqlens.append(len(rows))
                spans.append((request, start, end))
    if not spans:
        return None
    columns = [rows, depths, cu_seqlens, *zip(*spans, strict=True)]
    joined = async_tensor_h2d([x for column in columns for x in column], step.seq_lens.device, torch.int64)
    step_rows, span_depths, span_bounds, requests, starts, ends = joined.split([len(x) for x in columns])
    longest = max(end - start for _, start, end in spans)
    return Spans(
        step_rows, span_depths, span_bounds, starts, ends, step.block_table_tensor[requests], longest
    )


def attend_within(
    spans: Spans, q: Tensor, k: Tensor, v: Tensor, out: Tensor, options: dict[str, Any], clamped: bool
) -> None:
    """Overwrites the spans' rows of `out`. Unless `clamped`, a query sees its whole span, past the window."""
    q = q[spans.rows]
    options = {
        **options,
        "cu_seqlens_q": spans.cu_seqlens,
        "page_table": spans.page_table,
        "out_dtype": out.dtype,
    }
    left, _ = options.pop("window", (None, None))
    result = foveal.attention(q, k, v, seqlens_k=spans.ends, window=(left, None), **options)
    if left is not None and not clamped and spans.longest > left + 1:
        # A query whose window starts inside its span sees exactly the span.
        whole = foveal.attention(
            q, k, v, starts_k=spans.starts, seqlens_k=spans.ends - spans.starts, **options
        )
        result = torch.where(spans.depths[:, None, None] > left, whole, result)
    out[spans.rows] = result
