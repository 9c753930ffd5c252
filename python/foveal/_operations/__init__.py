"""The operations beside attention: append_kv, merge, the softmax and Evoformer attention."""
