#include "kernels/schedule/chunks.h"

#include <gtest/gtest.h>

namespace foveal {
namespace {

TEST(Chunks, CoverTheTilesInOrder) {
  for (const Chunks<int> chunks : {Chunks(64), Chunks(128)}) {
    for (int tile = 0; tile < 3000; ++tile) {
      const int chunk = chunks.of_tile(tile);
      ASSERT_LE(chunks.first_tile(chunk), tile);
      ASSERT_LT(tile, chunks.first_tile(chunk + 1));
      ASSERT_EQ(chunks.ends_with(tile), tile + 1 == chunks.first_tile(chunk + 1)) << tile;
    }
  }
}

TEST(Chunks, GrowFrom512KeysTo4096) {
  for (const int tile_keys : {64, 128}) {
    const Chunks chunks(tile_keys);
    const auto size_at = [&](int key) {
      const int chunk = chunks.of_tile(key / tile_keys);
      return (chunks.first_tile(chunk + 1) - chunks.first_tile(chunk)) * tile_keys;
    };
    EXPECT_EQ(size_at(0), 512);
    EXPECT_EQ(size_at(2047), 512);
    EXPECT_EQ(size_at(2048), 1024);
    EXPECT_EQ(size_at(8192), 2048);
    EXPECT_EQ(size_at(32768), 4096);
    EXPECT_EQ(size_at(1 << 27), 4096);
  }
}

TEST(Chunks, OfKeysIncludeBothEnds) {
  const Chunks chunks(128);
  EXPECT_EQ(chunks.of_keys({511, 513}).size(), 2);
  EXPECT_EQ(chunks.of_keys({512, 1024}).size(), 1);
  EXPECT_EQ(chunks.of_keys({700, 700}).size(), 0);
}

}  // namespace
}  // namespace foveal
