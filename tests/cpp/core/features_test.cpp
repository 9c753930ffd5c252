// make_problem's handling of masks, biases, score terms and dropout.

#include <gtest/gtest.h>

#include <array>
#include <limits>

#include "valid_call.h"

namespace foveal::core {
namespace {

using Five = std::array<i64, 5>;
using Limits = std::numeric_limits<float>;

Five list(const rules::BroadcastShape& s) { return {s.outer, s.inner, s.heads, s.queries, s.keys}; }
Five list(const rules::BroadcastStrides& s) { return {s.outer, s.inner, s.head, s.query, s.key}; }

class FeatureOptions : public MakeProblem {
 protected:
  /// Two sequences, in 30 queries and 50 keys.
  void pack() {
    resize({30, 4, 16}, {50, 2, 16});
    options_.sequences = {.cu_seqlens_q = input({3}, DType::int32), .cu_seqlens_k = input({3}, DType::int32)};
  }

  TensorView floats(Shape shape) { return input(shape, DType::float32); }
  ColumnMask columns(Shape shape) { return {.hidden = input(shape, DType::int32)}; }
};

TEST_F(FeatureOptions, GridsAlignRightAndBroadcastAxesHaveNoStride) {
  options_.mask.dense = input({2, 1, 3, 1}, DType::boolean);
  options_.score.bias = {input({4, 1, 5}), floats({})};
  const ForwardProblem problem = forward();
  EXPECT_EQ(list(problem.dense_mask().shape), (Five{2, 1, 1, 3, 1}));
  EXPECT_EQ(list(problem.dense_mask().strides), (Five{3, 0, 0, 1, 0}));
  EXPECT_EQ(list(problem.bias[0].shape), (Five{1, 1, 4, 1, 5}));
  EXPECT_EQ(list(problem.bias[0].strides), (Five{0, 0, 5, 0, 1}));
  EXPECT_TRUE(problem.bias[1].given);
  EXPECT_EQ(problem.bias[1].dtype, DType::float32);
  EXPECT_EQ(list(problem.bias[1].strides), Five{});
  EXPECT_EQ(problem.sequences.keys.longest, rules::kMaxRows);
}

TEST_F(FeatureOptions, GridsTellTwoBatchAxesApart) {
  resize({2, 7, 3, 4, 16}, {2, 7, 5, 2, 16});
  private_options_.two_batch_axes = true;
  options_.score.bias = {input({2, 1, 4, 3, 5}), input({7, 1, 1, 5})};
  EXPECT_EQ(list(forward().bias[0].strides), (Five{60, 0, 15, 5, 1}));
  EXPECT_EQ(list(forward().bias[1].strides), (Five{0, 5, 0, 0, 1}));
}

TEST_F(FeatureOptions, RefusesGridsThatDoNotFit) {
  options_.score.bias[0] = input({2, 3, 5});
  EXPECT_TRUE(
      forward_refuses("bias has shape [2, 3, 5], but must broadcast to [B, Hq, Sq, Sk] = [2, 4, 3, 5]"));
  options_.score.bias[1] = input({3, 6});
  EXPECT_TRUE(forward_refuses("bias[1] has shape [3, 6]"));
  options_.mask.dense = input({1, 2, 4, 3, 5}, DType::boolean);
  EXPECT_TRUE(forward_refuses("mask has shape [1, 2, 4, 3, 5]"));
  options_.mask.dense = input({5}, DType::int32);
  EXPECT_TRUE(forward_refuses<DTypeError>("mask has dtype int32, but must be bool"));
  options_.score.bias[0] = input({5}, DType::float16);
  EXPECT_TRUE(forward_refuses<DTypeError>("bias has dtype float16, but must be bfloat16 like q, or float32"));
  device_.kind = DeviceKind::cuda;
  options_.score.bias[0] = input({5});
  EXPECT_TRUE(forward_refuses("bias is on cuda:0"));
}

TEST_F(FeatureOptions, TheSmallestMaskOrBiasBoundsPackedSequences) {
  pack();
  options_.score.bias = {input({2, 4, 20, 1}), input({1, 64})};
  EXPECT_EQ(forward().sequences.queries.longest, 20);
  EXPECT_EQ(forward().sequences.keys.longest, 64);
  options_.mask.dense = input({18, 40}, DType::boolean);
  EXPECT_EQ(forward().sequences.queries.longest, 18);
  EXPECT_EQ(forward().sequences.keys.longest, 40);
  EXPECT_EQ(forward().likely_queries, 18);
  // A column mask does not broadcast along the keys.
  options_.mask.columns = columns({1, 1, 1, 4});
  EXPECT_EQ(forward().sequences.keys.longest, 1);
  options_.mask.dense = input({3, 1, 18, 40}, DType::boolean);
  EXPECT_TRUE(forward_refuses("= [2, 4, at least the longest sequence, at least the longest sequence]"));
}

TEST_F(FeatureOptions, ReadsAColumnMask) {
  options_.mask.columns = {input({1, 2, 5, 4}, DType::int64), true, Corner::bottom_right};
  const rules::ColumnMask mask = forward().mask.columns;
  EXPECT_EQ((std::array{mask.batches, mask.heads, mask.keys}), (std::array{1, 2, 5}));
  EXPECT_EQ(
      (Five{mask.batch_stride, mask.head_stride, mask.key_stride, mask.bound_stride, mask.values.stride}),
      (Five{0, 20, 4, 1, 1}));
  EXPECT_TRUE(mask.values.is_int64 && mask.causal && mask.bottom_right);
}

TEST_F(FeatureOptions, RefusesColumnMasksThatDoNotFit) {
  for (const ColumnMask& mask :
       {columns({3, 1, 5, 4}), columns({1, 3, 5, 4}), columns({1, 0, 5, 4}), columns({1, 8, 5, 4}),
        columns({1, 1, 1, 4}), columns({1, 1, 5, 2}), columns({1, 1, 5, 4, 1})}) {
    options_.mask.columns = mask;
    EXPECT_TRUE(forward_refuses("[B or 1, Hm, Sk, 4] = [2 or 1, a divisor of 4, 5, 4]"));
  }
  options_.mask.columns = {.hidden = floats({1, 1, 5, 4})};
  EXPECT_TRUE(forward_refuses<DTypeError>("column_mask has dtype float32"));
  options_.mask = {.align = Corner::top_left,
                   .columns = ColumnMask{input({1, 1, 5, 4}, DType::int32), true, Corner::bottom_right}};
  private_options_.origin.key = 16;
  EXPECT_TRUE(forward_refuses("column_mask is aligned bottom_right"));
}

TEST_F(FeatureOptions, ReadsScoreTermsAndSinks) {
  options_.score = {.softcap = 30,
                    .alibi_slopes = floats({2, 4}),
                    .alibi_distance = AlibiDistance::sqrt,
                    .sinks = floats({4})};
  const ForwardProblem problem = forward();
  EXPECT_EQ(problem.score.softcap, 30);
  EXPECT_EQ(problem.features & kScoreTerms, Features::softcap | Features::alibi | Features::sqrt_distance);
  EXPECT_EQ(problem.score.slopes.batch_stride, 4);
  EXPECT_EQ(problem.sinks.head_stride, 1);
  options_.score.alibi_slopes = floats({4});
  EXPECT_EQ(forward().score.slopes.batch_stride, 0);
  options_.score.alibi_slopes.reset();
  EXPECT_EQ(forward().features & kScoreTerms, Features::softcap);
}

TEST_F(FeatureOptions, RefusesBadScoreTermsAndSinks) {
  for (const float softcap : {0.0F, -1.0F, Limits::infinity(), Limits::quiet_NaN(), Limits::denorm_min()}) {
    options_.score.softcap = softcap;
    EXPECT_TRUE(forward_refuses("softcap is "));
  }
  options_.score.alibi_slopes = floats({2});
  EXPECT_TRUE(forward_refuses("alibi_slopes has shape [2], but must have shape [Hq] = [4]"));
  options_.score.alibi_slopes = floats({2, 4, 1});
  EXPECT_TRUE(forward_refuses("[Hq] = [4] or [B, Hq] = [2, 4]"));
  options_.score.sinks = floats({2, 4});
  EXPECT_TRUE(forward_refuses("sinks has shape [2, 4]"));
  options_.score.sinks = input({4});
  EXPECT_TRUE(forward_refuses<DTypeError>("sinks has dtype bfloat16, but must be float32"));
}

TEST_F(FeatureOptions, DropoutNeedsAProbabilityAndAState) {
  options_.dropout = {0.25F, input({2}, DType::int64)};
  EXPECT_EQ(forward().dropout.threshold, 16384);
  EXPECT_TRUE(forward().dropout.state.is_int64);
  for (const float probability : {-0.1F, 1.5F, Limits::quiet_NaN()}) {
    options_.dropout.probability = probability;
    EXPECT_TRUE(forward_refuses("but must be from 0 to 1"));
  }
  options_.dropout.probability = 0.1F;
  EXPECT_TRUE(forward_refuses("dropout_p is 0.1, which needs an rng_state"));
  options_.dropout = {0.1F, input({2}, DType::int32)};
  EXPECT_TRUE(forward_refuses<DTypeError>("rng_state has dtype int32, but must be int64"));
  options_.dropout = {0.1F, input({3}, DType::int64)};
  EXPECT_TRUE(forward_refuses("rng_state has shape [3]"));
}

TEST_F(FeatureOptions, DropoutNeedsAnOriginOnABlockBoundary) {
  for (const rules::Origin& unaligned : {rules::Origin{.query = 8}, rules::Origin{.key = 17}}) {
    options_.mask.align = Corner::top_left;
    options_.dropout = {0.1F, input({2}, DType::int64)};
    private_options_.origin = {1, 3, 16, 48};
    EXPECT_TRUE(forward().dropout.given());
    private_options_.origin = unaligned;
    EXPECT_TRUE(forward_refuses("with dropout both must be multiples of 16"));
  }
}

TEST_F(FeatureOptions, GradientsHaveTheShapesOfTheirTensors) {
  options_.score = {.bias = {input({5}), input({4, 3, 1})}, .sinks = floats({4})};
  backward_.grad_bias[1] = output({4, 3, 1}, DType::float32);
  backward_.grad_sinks = output({4}, DType::float32);
  const BackwardProblem problem = backward();
  EXPECT_FALSE(problem.grad_bias[0].given);
  EXPECT_EQ(list(problem.grad_bias[1].shape), (Five{1, 1, 4, 3, 1}));
  EXPECT_EQ(list(problem.grad_bias[1].strides), (Five{0, 0, 3, 1, 0}));
  EXPECT_EQ(list(problem.grad_sinks.shape), (Five{1, 1, 4, 1, 1}));
  EXPECT_EQ(list(problem.grad_sinks.strides), (Five{0, 0, 1, 0, 0}));
  backward_.grad_bias[0] = output({3, 5});
  EXPECT_TRUE(backward_refuses("grad_bias[0] has shape [3, 5], but must have shape [Sk] = [5]"));
}

TEST_F(FeatureOptions, RefusesGradientsWithNoTensorOrNoMemoryOfTheirOwn) {
  backward_.grad_bias[1] = output({5});
  EXPECT_TRUE(backward_refuses("there is no bias[1]"));
  backward_.grad_sinks = output({4}, DType::float32);
  EXPECT_TRUE(backward_refuses("there are no sinks"));
  MutableTensorView gradient = output({5});
  options_.score.bias[0] = gradient.read_only();
  backward_.grad_bias[0] = gradient;
  EXPECT_TRUE(backward_refuses("grad_bias[0] shares memory with bias"));
  gradient = output({5});
  gradient.strides[0] = 0;
  options_.score.bias[0] = input({5});
  backward_.grad_bias[0] = gradient;
  EXPECT_TRUE(backward_refuses("grad_bias[0] overlaps itself"));
}

}  // namespace
}  // namespace foveal::core
