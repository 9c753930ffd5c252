// Every step's dS has a place of its own in its portion.
#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "kernels/families/sm90/stored/layout.h"

namespace foveal::sm90::stored {
namespace {

/// How often each panel of one head is written, over all tiles of the portion.
std::vector<int> writes_of(const rules::BandMask& band, Tile tile, const Layout& layout) {
  std::vector<int> writes(layout.head_panels(tile.strips()));
  for (int number = 0; number < layout.tiles; ++number) {
    const Interval own = tile.panels(band, layout.portion.tile(number));
    for (int strip = 0; strip < tile.strips(); ++strip) {
      for (int panel = own.begin; panel < own.end; ++panel)
        ++writes.at(layout.origin(number, own, tile.strips()) + strip * layout.row_panels + panel);
    }
  }
  return writes;
}

TEST(StoredLayout, NoTwoStepsShareAPanel) {
  std::mt19937 generator(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  const auto below = [&](int end) { return static_cast<int>(generator() % end); };
  const auto reach = [&] { return below(2) == 0 ? rules::Band::kUnlimited : below(700); };
  for (int round = 0; round < 2000; ++round) {
    const rules::Sequence sequence{
        .diagonal = below(1000) - 500, .queries = {0, 1 + below(2000)}, .keys = {0, 1 + below(2000)}};
    const rules::BandMask band({reach(), reach()}, sequence);
    const Tile tile{64 << below(2), 32 << below(3)};
    const int tiles = ceil_div(sequence.keys.length, tile.keys);
    const int stride = 1 + below(tiles);
    const int row = row_panels(band, tile, tiles, stride);
    int covered = 0;
    for (int first = 0; first < stride; ++first) {
      const Portion portion{.first_tile = first, .tile_stride = stride};
      const Layout layout{.portion = portion, .tiles = portion.tiles_before(tiles), .row_panels = row};
      covered += layout.tiles;
      for (const int writes : writes_of(band, tile, layout)) ASSERT_LE(writes, 1) << "round " << round;
    }
    ASSERT_EQ(covered, tiles);
  }
}

TEST(StoredLayout, ACausalMaskLeavesNoGap) {
  const rules::BandMask band({.right = 0}, {.queries = {0, 1024}, .keys = {0, 1024}});
  const Tile tile{128, 64};
  const Layout layout{.tiles = 8, .row_panels = row_panels(band, tile, 8, 1)};
  for (const int writes : writes_of(band, tile, layout)) ASSERT_EQ(writes, 1);
}

TEST(StoredLayout, EachLaneHasTheQueriesOfItsAccumulator) {
  for (int position = 0; position < 128; ++position) {
    const int lane = position % 32 / 8;
    const int slot = position / 32 * 8 + position % 8;
    EXPECT_EQ(query_at(position), slot / 2 * 8 + 2 * lane + slot % 2);
  }
}

}  // namespace
}  // namespace foveal::sm90::stored
