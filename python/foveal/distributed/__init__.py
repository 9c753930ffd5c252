"""Context parallelism: attention over sequences whose rows are split among torch.distributed ranks."""

from foveal.distributed._attention import attention
from foveal.distributed._sharding import Sharding

__all__ = ["Sharding", "attention"]
