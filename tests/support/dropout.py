"""Dropout's keep mask from its definition: each position has a 16-bit number, and low numbers are dropped.

A number's upper byte is its own. The 32 positions of a word share what follows.
"""

import math

import torch

LEVELS = 1 << 16
_WORD = (1 << 32) - 1


def threshold_for(probability):
    """The nearest level. Only 0 and 1 themselves round to the ends."""
    probability = torch.tensor(probability, dtype=torch.float32).item()
    if probability in (0, 1):
        return int(probability) * LEVELS
    return min(max(math.floor(probability * LEVELS + 0.5), 1), LEVELS - 1)


def gain_for(probability):
    kept_levels = LEVELS - threshold_for(probability)
    return LEVELS / kept_levels if kept_levels else 0.0


def philox(counter, key, rounds=7):
    """Philox4x32 on four int64 tensors of 32-bit words. Products wrap round, which keeps their bits."""
    a, b, c, d = counter
    for step in range(rounds):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a = ((second >> 32) ^ b ^ ((key & _WORD) + step * 0x9E3779B9)) & _WORD
        c = ((first >> 32) ^ d ^ ((key >> 32 & _WORD) + step * 0xBB67AE85)) & _WORD
        b, d = second & _WORD, first & _WORD
    return a, b, c, d


def keep_mask(shape, probability, rng_state, device, origin=(0, 0, 0, 0)):
    """[B,H,Sq,Sk]: whether each probability is kept."""
    seed, offset = rng_state.tolist() if isinstance(rng_state, torch.Tensor) else rng_state
    batch, head, i, j = (
        torch.arange(first, first + size, device=device) for first, size in zip(origin, shape, strict=True)
    )
    stream = offset + (batch[:, None] << 32 | head) * (0x9E3779B97F4A7C15 - (1 << 64))
    stream = stream[..., None, None, None]

    # Sixteen keys share two counters, and the 8 words from those give each key 8 binary digits.
    first_block = origin[3] // 16
    blocks = torch.arange(first_block, (origin[3] + shape[3]) // 16 + 1, device=device)
    counter = (
        (i // 16 * 8 + i % 8)[:, None, None],
        blocks[:, None] * 2 + torch.arange(2, device=device),
        stream & _WORD,
        stream >> 32 & _WORD,
    )
    digits = torch.stack(philox(counter, seed), -1).flatten(-2)
    block_of_key = j // 16 - first_block
    bit = (j % 8 * 4 + j // 8 % 2 + (i // 8 % 2 * 2)[:, None]).int()
    number = (digits[..., 0] * 0x9E3779B9 >> 24 & 255).int().index_select(-1, block_of_key)
    for place in range(8):
        number |= (digits[..., place].int().index_select(-1, block_of_key) >> bit & 1) << 8 + place
    return number >= threshold_for(probability)
