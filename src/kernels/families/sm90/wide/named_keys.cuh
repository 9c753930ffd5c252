// Under key_indices, the keys of a step are looked up, and the consumers are told which they were.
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

/// The key of one row of a tile.
template <class Config>
struct FoundKey {
  KeyPlace<Config::kPaged> place{};
  /// -1 for a row of zeros.
  int position = -1;
};

/// The key that a slot of the work's list names. The slot may lie past the list's end.
template <class Config>
FOVEAL_DEVICE FoundKey<Config> find_named_key(const Attention& attention, const IndexFaults& faults,
                                              const Work& work, int slot) {
  const rules::Sequence& sequence = work.sequence;
  const i64 entry = slot < attention.key_indices.count ? named_entry(attention, work, slot) : -1;
  const bool wanted = entry >= work.keys_in_use.begin && entry < work.keys_in_use.end;
  FoundKey<Config> key;
  if (wanted) key.place = {attention, sequence, static_cast<int>(entry), true};
  if (key.place.exists()) key.position = static_cast<int>(entry);
  if (entry >= sequence.keys.length || (wanted && key.position < 0))
    faults.of_sequences[sequence.batch] = faults.state->out_of_range = 1;
  return key;
}

/// One producer lane's entry of a step.
template <class Config>
class NamedKey {
 public:
  FOVEAL_DEVICE NamedKey(const Attention& attention, const IndexFaults& faults, const Work& work, Step step,
                         int share)
      : row_(share * ptx::kWarpSize + ptx::lane()),
        key_(find_named_key<Config>(attention, faults, work, step.first_row + row_)) {}

  [[nodiscard]] FOVEAL_DEVICE typename RowLoader<Config>::Place place() const { return {{key_.place}}; }

  FOVEAL_DEVICE void write_to(NamedKeys& keys) const { keys.positions[row_] = key_.position; }

 private:
  static_assert(Config::kProducerWarps * ptx::kWarpSize == NamedKeys::kKeys);

  int row_;
  FoundKey<Config> key_;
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
