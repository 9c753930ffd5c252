// The checks of paged and fp8 caches.

#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <utility>

#include "core/checks/indices.h"
#include "valid_call.h"

namespace foveal::core {
namespace {

class Caches : public MakeProblem {
 protected:
  /// Each sequence has 3 entries, into a pool of 7 pages of 4 keys.
  void page() {
    forward_.k = input({7, 4, 2, 16});
    forward_.v = input({7, 4, 2, 8});
    options_.sequences.page_table = input({2, 3}, DType::int32);
  }

  void quantise() { forward_.k.dtype = forward_.v.dtype = DType::float8_e4m3; }

  TensorView floats(Shape shape) { return input(shape, DType::float32); }
};

TEST_F(Caches, ATableGivesEachSequenceTheRowsOfItsPages) {
  EXPECT_FALSE(forward().pages.given());
  page();
  const ForwardProblem problem = forward();
  EXPECT_EQ(problem.pages.page_size, 4);
  EXPECT_EQ(problem.pages.pool_pages, 7);
  EXPECT_EQ(problem.pages.batch_stride, 3);
  EXPECT_EQ(problem.pages.entry_stride, 1);
  EXPECT_FALSE(problem.pages.entries.is_int64);
  EXPECT_EQ(problem.sequences.batch_size, 2);
  EXPECT_EQ(problem.sequences.keys.rows, 12);
  EXPECT_EQ(problem.k.strides.outer, 4 * 2 * 16);
}

TEST_F(Caches, AHugeTableIsCutToTheRowLimit) {
  page();
  options_.sequences.page_table = input({2, 1LL << 40}, DType::int64);
  EXPECT_EQ(forward().sequences.keys.rows, rules::kMaxRows);
  EXPECT_TRUE(forward().pages.entries.is_int64);
}

TEST_F(Caches, RefusesABadTable) {
  page();
  options_.sequences.page_table = input({6}, DType::int32);
  EXPECT_TRUE(forward_refuses("page_table has shape [6], but must have shape [B, pages]"));
  page();
  options_.sequences.page_table = input({3, 3}, DType::int32);
  EXPECT_TRUE(forward_refuses("page_table has shape [3, 3]"));
  page();
  options_.sequences.page_table = floats({2, 3});
  EXPECT_TRUE(forward_refuses<DTypeError>("page_table has dtype float32"));
  page();
  options_.sequences.cu_seqlens_k = input({3}, DType::int32);
  EXPECT_TRUE(forward_refuses("page_table and cu_seqlens_k both say where the keys live"));
}

TEST_F(Caches, RefusesABadPool) {
  page();
  forward_.k = input({28, 2, 16});
  EXPECT_TRUE(forward_refuses("k has shape [28, 2, 16], but with page_table must have 4 axes"));
  page();
  forward_.k = input({7, 0, 2, 16});
  EXPECT_TRUE(forward_refuses("its page size must be from 1"));
  page();
  forward_.v = input({6, 4, 2, 8});
  EXPECT_TRUE(forward_refuses("v has shape [6, 4, 2, 8]"));
}

TEST_F(Caches, ABiasCoversAllPagesUnlessThereAreLengths) {
  page();
  options_.score.bias[0] = input({3, 10});
  options_.sequences.seqlens_k = input({2}, DType::int32);
  EXPECT_EQ(forward().sequences.keys.longest, 10);
  options_.sequences.seqlens_k.reset();
  EXPECT_TRUE(forward_refuses("bias covers 10 rows of k, but without seqlens_k must cover all 12"));
}

TEST_F(Caches, OnlyEntriesThatHoldKeysInUseAreChecked) {
  // Sequence 0 uses entries 0 and 1, and sequence 1 only entry 1.
  std::array<std::int32_t, 6> table{6, 0, -1, 99, 3, 7};
  std::array<std::int32_t, 2> starts{0, 4};
  std::array<std::int32_t, 2> lengths{5, 4};
  page();
  options_.sequences = {.starts_k = TensorView::contiguous(starts.data(), DType::int32, {2}),
                        .seqlens_k = TensorView::contiguous(lengths.data(), DType::int32, {2}),
                        .page_table = TensorView::contiguous(table.data(), DType::int32, {2, 3})};
  const auto check = [&] { check_indices(forward(), Pass::forward); };
  EXPECT_NO_THROW(check());
  lengths = {9, 4};
  EXPECT_TRUE(refuses(check, "page_table[0, 2] is -1"));
  lengths = {5, 5};
  EXPECT_TRUE(refuses(check, "page_table[1, 2] is 7"));
  lengths = {13, 4};
  EXPECT_TRUE(refuses(check, "seqlens_k[0] is 13, but must be from 0 to 12"));
  lengths = {5, 4};
  starts = {0, 3};
  EXPECT_TRUE(refuses(check, "page_table[1, 0] is 99"));
}

TEST_F(Caches, Fp8IsForBothKAndVUnderNarrowQueries) {
  quantise();
  EXPECT_FALSE(forward().k_scale.given());
  forward_.v.dtype = DType::bfloat16;
  EXPECT_TRUE(forward_refuses<DTypeError>("v has dtype bfloat16"));
  forward_.v.dtype = DType::float8_e4m3;
  EXPECT_TRUE(forward_refuses<DTypeError>("v has dtype float8_e4m3"));
  quantise();
  forward_.q.dtype = DType::float32;
  EXPECT_TRUE(forward_refuses<DTypeError>("float16 or bfloat16, because k and v are float8_e4m3"));
  quantise();
  forward_.q.dtype = DType::float8_e4m3;
  EXPECT_EQ(forward().element(), DType::bfloat16);
  forward_.q.dtype = DType::float8_e5m2;
  EXPECT_TRUE(forward_refuses<DTypeError>("q has dtype float8_e5m2"));
}

TEST_F(Caches, ScalesBroadcastOverSequencesAndKeyHeads) {
  using Pair = std::pair<i64, i64>;
  quantise();
  const auto strides = [&](Shape shape) {
    options_.cache_scales.v = floats(shape);
    const rules::HeadValues scale = forward().v_scale;
    return Pair{scale.batch_stride, scale.head_stride};
  };
  EXPECT_EQ(strides({}), Pair(0, 0));
  EXPECT_EQ(strides({2}), Pair(0, 1));
  EXPECT_EQ(strides({2, 1}), Pair(1, 0));
  EXPECT_EQ(strides({2, 2}), Pair(2, 1));
  EXPECT_TRUE(forward().v_scale.given());
  EXPECT_FALSE(forward().k_scale.given());
}

TEST_F(Caches, RefusesBadScales) {
  options_.cache_scales.k = floats({});
  EXPECT_TRUE(forward_refuses("k_scale is given, but k and v have dtype bfloat16"));
  quantise();
  options_.cache_scales.v = floats({4});
  EXPECT_TRUE(forward_refuses("v_scale has shape [4], but must broadcast to [B, Hk] = [2, 2]"));
  quantise();
  options_.cache_scales.k = floats({1, 2, 2});
  EXPECT_TRUE(forward_refuses("k_scale has shape [1, 2, 2]"));
  quantise();
  options_.cache_scales.k = input({2});
  EXPECT_TRUE(forward_refuses<DTypeError>("k_scale has dtype bfloat16"));
}

TEST_F(Caches, NeitherKindHasABackward) {
  options_.sequences.page_table = input({2, 1}, DType::int32);
  EXPECT_TRUE(backward_refuses("a paged cache has no backward"));
  backward_.k.dtype = backward_.v.dtype = DType::float8_e4m3;
  EXPECT_TRUE(backward_refuses("an fp8 cache has no backward"));
}

TEST_F(Caches, BatchInvarianceIsOffUnlessAskedFor) {
  EXPECT_FALSE(forward().has(Features::batch_invariant));
  options_.batch_invariant = true;
  EXPECT_TRUE(forward().has(Features::batch_invariant));
}

}  // namespace
}  // namespace foveal::core
