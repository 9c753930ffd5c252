// Dropout: whether the probability at (query, key) is kept. A dropout rule is made for one head of one
// sequence, and its answer may depend on positions alone, never on tile shapes or the back end.
#pragma once

#include "rules/philox.h"
#include "rules/portable.h"
#include "rules/sequences.h"

namespace foveal::rules {

struct DropoutTerms {
  static constexpr int kLevels = 1 << 16;

  /// A probability is dropped with a chance of this many in kLevels; 0 for no dropout.
  int threshold = 0;
  /// (seed, offset).
  IndexArray state{};

  [[nodiscard]] FOVEAL_PORTABLE bool given() const { return threshold != 0; }

  [[nodiscard]] FOVEAL_PORTABLE constexpr float keep_rate() const {
    return static_cast<float>(kLevels - threshold) / kLevels;
  }

  /// What kept probabilities are multiplied by.
  [[nodiscard]] FOVEAL_PORTABLE constexpr float gain() const {
    return threshold == kLevels ? 0 : kLevels / static_cast<float>(kLevels - threshold);
  }

  /// Only 0 and 1 themselves round to 0 and 1.
  FOVEAL_PORTABLE static constexpr int threshold_for(double probability) {
    if (probability <= 0 || probability >= 1) return probability <= 0 ? 0 : kLevels;
    return clamped(static_cast<int>(2 * probability * kLevels + 1) / 2, 1, kLevels - 1);
  }
};

/// Keep bits come in words of 32. A word covers two queries, 8 apart, and 16 keys, all within an aligned
/// block of 16 x 16. That is what four lanes of a tensor-core tile hold, and it transposes in whole nibbles.
class Dropout {
 public:
  Dropout() = default;

  FOVEAL_PORTABLE Dropout(const DropoutTerms& terms, const Origin& origin, const Sequence& sequence, int head)
      : seed_(terms.state[0]),
        // An odd multiplier spreads the heads' streams far from any offsets that a caller counts through.
        stream_(terms.state[1] + (u64{static_cast<u32>(origin.batch + sequence.batch)} << 32 |
                                  static_cast<u32>(origin.head + head)) *
                                     0x9e3779b97f4a7c15ULL),
        threshold_(terms.threshold),
        first_query_(origin.query),
        first_key_(origin.key) {}

  FOVEAL_PORTABLE static constexpr int bit_of(int query, int key) {
    return key % 8 * 4 + query / 8 % 2 * 2 + key / 8 % 2;
  }

  /// The word that holds the bit of (query, key).
  [[nodiscard]] FOVEAL_PORTABLE u32 word(int query, int key) const {
    const u32 row = static_cast<u32>(first_query_) + static_cast<u32>(query);
    const u32 column = static_cast<u32>(first_key_) + static_cast<u32>(key);
    const auto draw = [&](u32 nibble) {
      return Philox({row / 16 * 8 + row % 8, column / 16 * 2 + nibble, static_cast<u32>(stream_),
                     static_cast<u32>(stream_ >> 32)},
                    seed_);
    };
    // Each random word is one binary digit of 32 numbers of 8 bits. They are compared with the threshold's
    // upper byte all at once, from the lowest digit up.
    const auto compare = [&](const Philox& random, u32 nibble, u32 kept) {
      for (u32 digit = 0; digit < 4; ++digit) {
        const u32 limit = 0 - (threshold_ >> (8 + 4 * nibble + digit) & 1);
        kept = (random.words[digit] & kept) | (~limit & (random.words[digit] | kept));
      }
      return kept;
    };
    // The lower byte settles ties. One number in 256 has one, so a word's numbers can share that draw. It is
    // a hash of their lowest digits, to which no single one of them matters.
    const Philox low = draw(0);
    const u32 ties_kept = low.words[0] * 0x9e3779b9U >= threshold_ << 24 ? ~0U : 0;
    const u32 kept = compare(draw(1), 1, compare(low, 0, ties_kept));
    return threshold_ == DropoutTerms::kLevels ? 0 : kept;
  }

  [[nodiscard]] FOVEAL_PORTABLE bool keeps(int query, int key) const {
    return (word(query, key) >> bit_of(query, key) & 1) != 0;
  }

 private:
  u64 seed_ = 0;
  u64 stream_ = 0;
  u32 threshold_ = 0;
  int first_query_ = 0;
  int first_key_ = 0;
};

}  // namespace foveal::rules
