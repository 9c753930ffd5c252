"""`foveal demo`: one small GPT, trained once with foveal and once with PyTorch's SDPA."""
