// Under key_indices, the producers look up the keys of a step, and tell the consumers which they were.
#pragma once

#include "kernels/families/sm90/kv_loaders.cuh"
#include "kernels/families/sm90/wide/params.h"

namespace foveal::sm90::wide {

/// Travels with a tile of keys.
struct NamedKeys {
  static constexpr int kKeys = 64;

  /// -1 for a row of zeros.
  int positions[kKeys];

  /// Bit `slot` is set if that column of this thread's scores has a key. All lanes take part.
  [[nodiscard]] FOVEAL_DEVICE u32 slots() const {
    u32 slots = 0;
    FOVEAL_UNROLL
    for (int word = 0; word < 2; ++word) {
      const u32 keys = ptx::lanes_where(positions[32 * word + ptx::lane()] >= 0) >> 2 * lane_in_quad();
      // A thread has two columns of every eight. The product brings those four pairs of bits together.
      slots |= (keys & 0x03030303) * 0x01041040 >> 24 << 8 * word;
    }
    return slots;
  }
};

/// One producer lane's entry of a step.
template <class Config>
class NamedKey {
 public:
  FOVEAL_DEVICE NamedKey(const Attention& attention, const IndexFaults& faults, const Work& work, Step step,
                         int share)
      : row_(share * kWarpKeys + ptx::lane()) {
    const rules::Sequence& sequence = work.sequence;
    const int slot = step.first_row + row_;
    const i64 entry = ptx::lane() < kWarpKeys && slot < attention.key_indices.count
                          ? named_entry(attention, work, slot)
                          : -1;
    const bool wanted = entry >= work.keys_in_use.begin && entry < work.keys_in_use.end;
    if (wanted) place_.keys[0] = {attention, sequence, static_cast<int>(entry), true};
    position_ = place_.keys[0].exists() ? static_cast<int>(entry) : -1;
    if (entry >= sequence.keys.length || (wanted && position_ < 0))
      faults.of_sequences[sequence.batch] = faults.state->out_of_range = 1;
  }

  [[nodiscard]] FOVEAL_DEVICE const auto& place() const { return place_; }

  FOVEAL_DEVICE void write_to(NamedKeys& keys) const {
    if (ptx::lane() < kWarpKeys) keys.positions[row_] = position_;
  }

 private:
  static constexpr int kWarpKeys = NamedKeys::kKeys / Config::kProducerWarps;

  int row_;
  int position_;
  typename RowLoader<Config>::Place place_{};
};

/// The same for a step whose keys follow one another.
template <class Loader>
class AdjacentKeys {
 public:
  FOVEAL_DEVICE AdjacentKeys(const Attention& attention, const IndexFaults& /*faults*/, const Work& work,
                             Step step, int share)
      : place_(Loader::find(attention, work, step.first_row, share)) {}

  [[nodiscard]] FOVEAL_DEVICE const auto& place() const { return place_; }
  FOVEAL_DEVICE void write_to(NamedKeys& /*keys*/) const {}

 private:
  typename Loader::Place place_;
};

template <class Config, class Loader>
using StepKeys = Either<Config::kNamesKeys, NamedKey<Config>, AdjacentKeys<Loader>>;

}  // namespace foveal::sm90::wide
