#include "cuda/families/sm90/stored/costs.h"

#include <algorithm>
#include <cmath>

#include "cuda/plan/cost.h"
#include "kernels/schedule/splitting.h"

namespace foveal::cuda::sm90::stored {
namespace {

// What one SM takes, by measurement, for each:
constexpr double kProduct = 3.6e-7;  // score and channel of a product
constexpr double kWrite = 1.6e-5;    // score whose dS is stored
constexpr double kRead = 7e-5;       // score whose dS is read
constexpr double kAtomic = 3e-4;     // score that is added to a bias's gradient
constexpr double kConvert = 4e-4;    // element of that gradient, whose fp32 sum is cleared and converted
constexpr double kDelta = 0.015;     // channel of a tile whose delta the dQ kernel makes
constexpr double kMember = 0.4;      // sequence whose dS one block adds to a bias's gradient
constexpr double kSum = 1.5e-4;      // fp32 sum that one item leaves to another
constexpr double kItem = 2.5;        // item's start and end
constexpr double kLaunch = 5;        // launch

/// Until the last block finishes. Like items go in rounds. Unlike ones come longest first, so two rounds even
/// each other out, and only what is left over does not.
double finishing_time(double items, int blocks, double mean, double longest) {
  const double rounds = items / blocks;
  if (mean > 0.75 * longest) return kLaunch + std::ceil(rounds) * mean;
  const double left = std::fmod(rounds, 2);
  return kLaunch + greater(longest, rounds * mean + left / rounds * (2 - left) * (longest - mean));
}

}  // namespace

Costs::Costs(const core::BackwardProblem& problem, int blocks, kernels::Tile tile)
    : problem_(problem),
      blocks_(blocks),
      tile_(tile),
      tiles_(tile.count(problem.sequences.keys.rows)),
      head_size_(compiled_size(problem.head_size)),
      both_sizes_(head_size_ + compiled_size(problem.value_size)),
      biases_(static_cast<int>(std::ranges::count(problem.grad_bias, true, &core::OutputBroadcast::given))) {
  const rules::BandMask band = problem.band_of(problem.sequences[0]);
  for (int number = 0; number < tiles_; ++number) {
    const double queries = tile.panels(band, number).size() * kernels::kPanelQueries;
    scores_ += queries * tile.keys;
    most_queries_ = greater(most_queries_, queries);
  }
}

std::array<int, 3> Costs::likely_parts(i64 tiles) const {
  const auto filling = [&](i64 rounds) {
    const double steps = most_queries_ / tile_.queries * problem_.group_size();
    return static_cast<int>(
        clamped<i64>(rounds * blocks_ / tiles, 1, ceil_div<i64>(std::lround(steps), least_part_limit(true))));
  };
  return {filling(1), filling(2), filling(4)};
}

double Costs::without_storing(bool fuses) const {
  const int heads = problem_.sequences.batch_size * problem_.key_heads;
  const double channels = 2 * both_sizes_ + (fuses ? head_size_ : 0);
  double least = HUGE_VAL;
  for (const int parts : likely_parts(i64{heads} * tiles_))
    least = lesser(least, of_keys({heads, 1, parts}, channels * kProduct + biases_ * kAtomic));
  for (const core::OutputBroadcast& gradient : problem_.grad_bias)
    least += gradient.given ? static_cast<double>(gradient.shape.size()) * kConvert / blocks_ : 0;
  if (fuses) return least;
  // The dQ kernel splits its keys where queries are few, so it never leaves the GPU nearly idle.
  const double of_score = (head_size_ + both_sizes_) * kProduct;
  const double evenly = 1.0 * heads * problem_.group_size() * scores_ * of_score / blocks_;
  return least + lesser(of_queries({heads}, of_score, kItem + (both_sizes_ - head_size_) * kDelta),
                        1.6 * evenly + 4 * kLaunch);
}

double Costs::with_storing(const Portions& portions) const {
  const double of_item = kItem + (portions.tile_stride > 1 ? kTileQueries * head_size_ * kSum : 0);
  const int members = portions.batch_first ? problem_.sequences.batch_size : 1;
  const auto of_portion = [&](int heads) {
    if (heads == 0) return 0.0;
    const Launch portion{heads, portions.tile_stride, portions.parts};
    const double scores = scores_ * heads * problem_.group_size() / portions.tile_stride;
    return of_keys(portion, 2 * both_sizes_ * kProduct + kWrite) +
           of_queries(portion, greater(head_size_ * kProduct, kRead), of_item) +
           biases_ * (kLaunch + greater(1.5 * kRead * scores / blocks_, members * kMember));
  };
  const int whole = portions.all_heads / portions.heads;
  // One more launch makes delta.
  return kLaunch + portions.tile_stride *
                       (whole * of_portion(portions.heads) + of_portion(portions.all_heads % portions.heads));
}

double Costs::of_keys(const Launch& launch, double of_score) const {
  const bool splits = launch.parts > 1;
  const double share = of_score * problem_.group_size() / launch.parts;
  const double of_item = kItem + (splits ? tile_.keys * both_sizes_ * kSum : 0);
  const double items = 1.0 * launch.heads * ceil_div(tiles_, launch.tile_stride) * launch.parts;
  return (splits ? kLaunch : 0) + finishing_time(items, blocks_, scores_ / tiles_ * share + of_item,
                                                 most_queries_ * tile_.keys * share + of_item);
}

double Costs::of_queries(const Launch& launch, double of_score, double of_item) const {
  const int queries = problem_.sequences.queries.rows;
  const auto most_keys =
      static_cast<double>(lesser<i64>(problem_.sequences.keys.rows, band_width(problem_) + kTileQueries));
  const double mean_keys = lesser(scores_ / queries, most_keys);
  const double of_key = kTileQueries * of_score / launch.tile_stride;
  const double items = 1.0 * launch.heads * problem_.group_size() * ceil_div(queries, kTileQueries);
  return finishing_time(items, blocks_, mean_keys * of_key + of_item, most_keys * of_key + of_item);
}

}  // namespace foveal::cuda::sm90::stored
