from collections.abc import Callable
from typing import Any, TypeAlias

# Forward: q, k, v, out, lse, stats, residual. Before the residual, the backward adds grad_out, grad_lse, and
# the gradients of q, k, v, both biases, the sinks, and perhaps the score function's tensors.
_Tensors: TypeAlias = tuple[Any, ...]
_Options: TypeAlias = dict[str, Any]
# (tensor, its name) -> a DLPack capsule
_ToCapsule: TypeAlias = Callable[[Any, str], object]
# (q, bytes) -> a uint8 vector on q's device
_GetWorkspace: TypeAlias = Callable[[Any, int], object]
# entry, source
_Source: TypeAlias = tuple[str, str]

version: str
max_head_size: int
max_captured_tensors: int
residual_alignment: int

def read_directly(tensor_type: type, is_special: str, /) -> None: ...
def forward(
    tensors: _Tensors,
    options: _Options,
    to_capsule: _ToCapsule,
    get_workspace: _GetWorkspace,
    stream: int,
    threads: int,
    /,
) -> None: ...
def backward(
    tensors: _Tensors,
    options: _Options,
    to_capsule: _ToCapsule,
    get_workspace: _GetWorkspace,
    stream: int,
    threads: int,
    /,
) -> None: ...
def explain_forward(tensors: _Tensors, options: _Options, to_capsule: _ToCapsule, /) -> str: ...
def explain_backward(tensors: _Tensors, options: _Options, to_capsule: _ToCapsule, /) -> str: ...
def forward_sources(
    tensors: _Tensors, options: _Options, to_capsule: _ToCapsule, capability: int, /
) -> list[_Source]: ...
def backward_sources(
    tensors: _Tensors, options: _Options, to_capsule: _ToCapsule, capability: int, /
) -> list[_Source]: ...
def compile(entry: str, source: str, capability: int, /) -> str:
    """Fills the kernel cache, and returns the compiler's log."""

def is_cached(entry: str, source: str, capability: int, /) -> bool: ...

# k_cache, v_cache, k, v, seqlens, q, cu_seqlens, page_table, k_scale, v_scale, the same two if they are for
# each token, slots, positions, cos, sin, interleaved, rotated_q, whether to write k_cache, whether
# to write v_cache
def append_kv(call: _Tensors, to_capsule: _ToCapsule, stream: int, threads: int, /) -> None: ...
def append_kv_sources(call: _Tensors, to_capsule: _ToCapsule, capability: int, /) -> list[_Source]: ...

# classes, and options that hold a mask function and a block grid
def classify(call: _Tensors, to_capsule: _ToCapsule, stream: int, threads: int, /) -> None: ...
def classify_sources(call: _Tensors, to_capsule: _ToCapsule, capability: int, /) -> list[_Source]: ...

max_merge_parts: int

# outs, lses, out, lse
def merge(call: _Tensors, to_capsule: _ToCapsule, stream: int, threads: int, /) -> None: ...
def merge_sources(call: _Tensors, to_capsule: _ToCapsule, capability: int, /) -> list[_Source]: ...

# The members of QuantiseTensors, the options that place sequences, and a function that makes a workspace.
def quantise(call: _Tensors, to_capsule: _ToCapsule, stream: int, threads: int, /) -> None: ...
def quantise_sources(call: _Tensors, to_capsule: _ToCapsule, capability: int, /) -> list[_Source]: ...

# A softmax pass: the input (x or out), its partner (hidden or grad_out), the result, scale, causal, and the
# forward's way of hiding or None for the backward.
_SoftmaxPass: TypeAlias = tuple[Any, Any, Any, float, bool, str | None]

def softmax(call: _SoftmaxPass, to_capsule: _ToCapsule, stream: int, threads: int, /) -> None: ...
def softmax_sources(call: _SoftmaxPass, to_capsule: _ToCapsule, capability: int, /) -> list[_Source]: ...

class AnySize:
    """Lists a call's kernels at all sizes, or none if an earlier call differed only in its sizes."""

    def __init__(self, capability: int, /) -> None: ...
    def forward_sources(
        self, tensors: _Tensors, options: _Options, to_capsule: _ToCapsule, /
    ) -> list[_Source]: ...
    def backward_sources(
        self, tensors: _Tensors, options: _Options, to_capsule: _ToCapsule, /
    ) -> list[_Source]: ...
    def softmax_sources(self, call: _SoftmaxPass, to_capsule: _ToCapsule, /) -> list[_Source]: ...

class DeviceInfo:
    @property
    def index(self) -> int: ...
    @property
    def name(self) -> str: ...
    @property
    def capability(self) -> int:
        """90 for compute capability 9.0."""
    @property
    def sm_count(self) -> int: ...

def devices() -> list[DeviceInfo]: ...
def nvrtc_for(capability: int) -> tuple[str, int]: ...
def cache_directory() -> str:
    """Empty if kernels are not kept on disk."""

def cpu_instruction_set() -> str: ...
