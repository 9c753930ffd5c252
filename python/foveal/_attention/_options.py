"""The options of an attention call."""

from typing import Any, TypeAlias

# Keyword arguments by name, as src/python/options.cpp reads and checks them.
Options: TypeAlias = dict[str, Any]

BIASES = ("bias", "second_bias")
# The options that have gradients, in the order in which those follow the gradients of q, k and v.
LEARNABLE = (*BIASES, "sinks")
