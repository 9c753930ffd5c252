// Estimates how long a backward takes with and without storing dS, in microseconds on an H200.
#pragma once

#include "core/problem.h"
#include "cuda/plan/portions.h"
#include "kernels/families/sm90/stored/layout.h"

namespace foveal::cuda::sm90::stored {

namespace kernels = foveal::sm90::stored;

/// The queries in a tile of the product, and of the dQ kernel.
inline constexpr int kTileQueries = 128;

class Costs {
 public:
  /// For sequences that are all alike. `tile` is the dK/dV kernel's.
  Costs(const core::BackwardProblem& problem, int blocks, kernels::Tile tile);

  /// With `fuses`, the dK/dV kernel adds up dQ too. Otherwise there is a dQ kernel.
  [[nodiscard]] double without_storing(bool fuses) const;
  [[nodiscard]] double with_storing(const Portions& portions) const;

  /// Into how many parts that many tiles of keys could be split, to fill one, two or four rounds of blocks.
  [[nodiscard]] std::array<int, 3> likely_parts(i64 tiles) const;

 private:
  /// What one launch covers, as in Portions.
  struct Launch {
    int heads;
    int tile_stride = 1;
    int parts = 1;
  };

  /// Each takes the time of one score on one SM, and what an item adds.
  [[nodiscard]] double of_keys(const Launch& launch, double of_score) const;
  [[nodiscard]] double of_queries(const Launch& launch, double of_score, double of_item) const;

  const core::BackwardProblem& problem_;
  int blocks_;
  kernels::Tile tile_;
  int tiles_;
  double head_size_;
  double both_sizes_;
  /// The biases that get a gradient.
  int biases_ = 0;
  /// Of one query head, counting whole steps of the dK/dV kernel.
  double scores_ = 0;
  double most_queries_ = 0;
};

}  // namespace foveal::cuda::sm90::stored
