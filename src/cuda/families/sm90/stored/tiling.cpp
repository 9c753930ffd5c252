#include "cuda/families/sm90/stored/tiling.h"

#include <algorithm>
#include <utility>

#include "cuda/plan/backward/bias_gradients.h"

namespace foveal::cuda::sm90::stored {
namespace {

Tiling product_tiling(const core::Problem& problem) {
  Tiling tiling{{.owner = Owner::queries, .queries = kTileQueries, .keys = kernels::kPanelKeys}};
  const Footprint bytes{0, row_bytes(problem.head_size) + row_bytes(kTileQueries), 0};
  for (tiling.streamed_stages = 8; !fits(tiling, bytes);) --tiling.streamed_stages;
  return tiling;
}

/// Whether the biases' gradients are all dS itself, or all its sum over the batch.
bool are_of_stored(const core::BackwardProblem& problem) {
  const int entries = sums_bias_over_batch(problem) ? 1 : problem.sequences.batch_size;
  // What is stored has been through the derivatives of the score terms.
  const bool adds_only = has_only(problem.features & kScoreTerms, kAdditiveTerms);
  return std::ranges::all_of(problem.grad_bias, [&](const core::OutputBroadcast& gradient) {
    const rules::BroadcastShape& shape = gradient.shape;
    // An fp32 gradient may be far smaller than fp16 can hold.
    const bool has_range = problem.q.dtype == DType::bfloat16 || gradient.dtype == DType::float16;
    return !gradient.given || (adds_only && has_range && shape.queries > 1 && shape.keys > 1 &&
                               shape.heads == problem.query_heads && shape.outer * shape.inner == entries);
  });
}

/// What portions of one stride take of the workspace, in bytes.
class Memory {
 public:
  Memory(const core::BackwardProblem& problem, kernels::Tile tile, int tile_stride) {
    const rules::Sequences& sequences = problem.sequences;
    const Room room(problem, tile, tile_stride);
    of_head_ = static_cast<double>(room.panel_bytes + room.sum_bytes);
    of_part_ = 4.0 * ceil_div(room.tiles, tile_stride) * tile.keys * (problem.head_size + problem.value_size);
    unit_ =
        greater(2.0 * sequences.batch_size * problem.query_heads * sequences.queries.rows * problem.head_size,
                kLeastUnit);
    // Their fp32 sums are no longer needed.
    for (const core::OutputBroadcast& gradient : problem.grad_bias)
      saved_ += gradient.given ? 4.0 * static_cast<double>(gradient.shape.size()) : 0;
  }

  [[nodiscard]] double most_heads() const {
    return (lesser(kMostUnits * unit_, kMostBytes) + saved_) / of_head_;
  }

  /// What the time is multiplied by, so that more memory is taken only for a gain.
  [[nodiscard]] double price(const Portions& portions) const {
    const double parts = portions.parts > 1 ? portions.parts * of_part_ : 0;
    return 1 + kPriceOfUnit * portions.heads * (of_head_ + parts) / (unit_ + saved_);
  }

 private:
  /// The unit is the size of q, so that memory stays linear in the tokens. Small calls get a little more.
  static constexpr double kLeastUnit = 16 << 20;
  /// Three times the fp32 sums of dQ that a fused kernel takes. More gains under 2%.
  static constexpr double kMostUnits = 6;
  static constexpr double kMostBytes = 1 << 30;
  static constexpr double kPriceOfUnit = 0.005;

  /// Each for one key head.
  double of_head_;
  double of_part_;
  double unit_;
  double saved_ = 0;
};

/// The best ones, if they beat that time.
std::optional<Portions> choose_portions(const core::BackwardProblem& problem, kernels::Tile tile,
                                        const Costs& costs, double time) {
  const int tiles = tile.count(problem.sequences.keys.rows);
  const int all_heads = problem.sequences.batch_size * problem.key_heads;
  // Sequences that share a bias must be in one portion.
  const bool batch_first = sums_bias_over_batch(problem);
  const int together = batch_first ? problem.sequences.batch_size : 1;
  std::optional<Portions> best;
  for (int stride = 1; stride <= tiles; stride += ceil_div(stride, 4)) {
    const Memory memory(problem, tile, stride);
    const auto most = static_cast<int>(lesser<double>(memory.most_heads(), all_heads)) / together;
    for (int count = most; 4 * count > most; count -= ceil_div(count, 16)) {
      int last_parts = 0;
      for (const int parts : costs.likely_parts(i64{count} * together * ceil_div(tiles, stride))) {
        if (std::exchange(last_parts, parts) == parts) continue;
        const Portions portions{all_heads, count * together, stride, parts, batch_first};
        const double priced = costs.with_storing(portions) * memory.price(portions);
        if (priced < time) time = priced, best = portions;
      }
    }
    // A longer stride would only send dQ through memory more often.
    if (most >= lesser(all_heads / together, 8)) break;
  }
  return best;
}

}  // namespace

bool is_worth_trying(const core::BackwardProblem& problem, const Tiling& of_keys, bool fuses) {
  const rules::Sequences& sequences = problem.sequences;
  // The host must know where every step's dS goes.
  if (sequences.ragged() || sequences.diagonals.given() || problem.is_sparse()) return false;
  // A kernel that adds up dQ takes five products too, and narrow products cost less than the trip.
  const bool saves_products = !fuses && greater(problem.head_size, problem.value_size) > 64;
  const bool saves_atomics = problem.grad_bias[0].given || problem.grad_bias[1].given;
  return (saves_products || saves_atomics) && of_keys.queries % kernels::kPanelQueries == 0 &&
         !sums_along_rows(problem) && are_of_stored(problem);
}

std::optional<StoredTiling> choose_tiling(const core::BackwardProblem& problem, const DeviceInfo& device,
                                          const Tiling& of_keys, bool fuses) {
  const rules::Sequences& sequences = problem.sequences;
  if (i64{sequences.batch_size} * problem.query_heads == 0 ||
      problem.band_of(sequences[0]).keys_in_use().size() == 0)
    return std::nullopt;
  const kernels::Tile tile{of_keys.keys, of_keys.queries};
  const Costs costs(problem, device.sm_count, tile);
  const std::optional<Portions> portions =
      choose_portions(problem, tile, costs, costs.without_storing(fuses));
  if (!portions) return std::nullopt;
  return StoredTiling{tile, *portions, Room(problem, tile, portions->tile_stride), product_tiling(problem)};
}

}  // namespace foveal::cuda::sm90::stored
