// What a call's block mask and mask function do to tiles.
#pragma once

#include <vector>

#include "core/problem.h"

namespace foveal::cpu {

class BlockSummary {
 public:
  /// Sorts the lists, or classifies a mask function that has no block mask.
  BlockSummary(const core::Problem& problem, int threads);

  /// `partial` for a tile that has blocks of several classes too. A panel's or a strip's tile lies in one.
  [[nodiscard]] rules::TileClass classify(const rules::Sequence& sequence, int head, Interval queries,
                                          int tile) const;

  /// No tile after `tile` and before the result is visible.
  [[nodiscard]] int next_candidate(const rules::Sequence& sequence, int head, Interval queries,
                                   int tile) const;

 private:
  struct Listed {
    int block;
    rules::TileClass kind;
  };

  using SortedList = std::vector<Listed>;

  void sort_lists(const core::Problem& problem, int threads);

  /// The first entry of a query's list that does not come before that tile, or null.
  [[nodiscard]] const Listed* listed_from(const rules::Sequence& sequence, int head, int query,
                                          int tile) const;

  bool has_lists_;
  rules::BlockGrid grid_;
  rules::BlockClasses classes_;
  std::vector<unsigned char> own_classes_;
  std::vector<SortedList> lists_;
  rules::BlockRowStrides list_strides_{};
};

}  // namespace foveal::cpu
