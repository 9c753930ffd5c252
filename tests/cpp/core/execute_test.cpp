#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "api/execute.h"
#include "api/explain.h"
#include "refusal.h"

namespace foveal::core {
namespace {

using Indices = std::vector<std::int64_t>;

class CountingPlan final : public Plan {
 public:
  explicit CountingPlan(std::size_t workspace_bytes = 0) : workspace_bytes_(workspace_bytes) {}

  [[nodiscard]] std::size_t workspace_bytes() const override { return workspace_bytes_; }
  [[nodiscard]] std::string describe() const override { return "counts its runs\n"; }
  void run(const Resources& /*resources*/) const override { ++runs_; }

  [[nodiscard]] int runs() const { return runs_; }

 private:
  std::size_t workspace_bytes_;
  mutable int runs_ = 0;
};

/// The index tensors of one side, which has two sequences and ten rows.
struct Side {
  Indices boundaries{};
  Indices starts{};
  Indices lengths{};

  [[nodiscard]] rules::Layout layout() const {
    const auto view = [](const Indices& indices) {
      return rules::IndexArray{.data = indices.empty() ? nullptr : indices.data(), .is_int64 = true};
    };
    return {view(boundaries), view(starts), view(lengths), 10};
  }
};

template <class PassProblem = ForwardProblem>
int runs_with(const Side& queries, const Side& keys) {
  PassProblem problem;
  problem.features = Features::ragged;
  problem.sequences = {.batch_size = 2, .queries = queries.layout(), .keys = keys.layout()};
  const CountingPlan plan;
  api::execute(problem, plan, {});
  return plan.runs();
}

testing::AssertionResult refuses_keys(const Side& keys, const char* words) {
  return refuses([&] { runs_with({}, keys); }, words);
}

TEST(Execute, NeedsEnoughAlignedWorkspace) {
  alignas(kWorkspaceAlignment) std::array<std::byte, 512> memory{};
  const CountingPlan plan(100);
  const auto with = [&](const Resources& resources) {
    return [&plan, resources] { api::execute(ForwardProblem{}, plan, resources); };
  };
  EXPECT_TRUE(refuses(with({memory.data(), 99}), "workspace has 99 bytes, but this call needs 100"));
  EXPECT_TRUE(refuses(with({nullptr, 100}), "workspace has 0 bytes"));
  EXPECT_TRUE(refuses(with({&memory[128], 100}), "128 bytes past a multiple of 256"));
  EXPECT_TRUE(
      refuses(with({.workspace = memory.data(), .workspace_bytes = 100, .threads = -1}), "threads is -1"));
  EXPECT_TRUE(refuses(with({.threads = 1 << 30}), "must be from 1 to 4096"));
  EXPECT_EQ(plan.runs(), 0);
  with({memory.data(), 100})();
  EXPECT_EQ(plan.runs(), 1);
}

TEST(Execute, AcceptsIndicesAtTheirLimits) {
  EXPECT_EQ(runs_with<BackwardProblem>({.boundaries = {0, 0, 10}}, {.boundaries = {3, 7, 7}}), 1);
  EXPECT_EQ(runs_with<BackwardProblem>({.lengths = {0, 10}}, {.starts = {10, 4}, .lengths = {0, 6}}), 1);
  EXPECT_EQ(runs_with<BackwardProblem>({.boundaries = {1, 5, 10}, .lengths = {4, 5}},
                                       {.boundaries = {0, 4, 9}, .starts = {4, 2}}),
            1);
}

TEST(Execute, NamesTheFaultInAnIndexTensor) {
  EXPECT_TRUE(refuses_keys({.boundaries = {-1, 4, 10}}, "cu_seqlens_k[0] is -1, but must be from 0 to 10"));
  EXPECT_TRUE(refuses_keys({.boundaries = {0, 4, 11}}, "cu_seqlens_k[2] is 11"));
  EXPECT_TRUE(refuses_keys({.boundaries = {0, 6, 5}}, "cu_seqlens_k[2] is 5 and cu_seqlens_k[1] is 6"));
  EXPECT_TRUE(refuses_keys({.starts = {0, 11}}, "starts_k[1] is 11, but must be from 0 to 10"));
  EXPECT_TRUE(refuses_keys({.boundaries = {0, 4, 10}, .starts = {5, 0}},
                           "starts_k[0] is 5, but must be from 0 to 4"));
  EXPECT_TRUE(refuses_keys({.lengths = {-1, 0}}, "seqlens_k[0] is -1"));
  EXPECT_TRUE(refuses_keys({.lengths = {0, 1LL << 32}}, "seqlens_k[1] is 4294967296"));
  EXPECT_TRUE(refuses_keys({{0, 4, 10}, {0, 2}, {4, 5}}, "seqlens_k[1] is 5, but must be from 0 to 4"));
  EXPECT_TRUE(refuses([] { runs_with({.lengths = {11, 0}}, {}); }, "seqlens_q[0] is 11"));
}

TEST(Execute, OnlyTheForwardsKeysMayOverlapOrBeOutOfOrder) {
  for (const Side& side : {Side{.boundaries = {0, 4, 10}, .lengths = {5, 6}},
                           Side{.boundaries = {6, 0, 0}, .lengths = {4, 6}}}) {
    EXPECT_EQ(runs_with({}, side), 1);
    EXPECT_TRUE(refuses([&] { runs_with<BackwardProblem>({}, side); }, "key sequences must be in order"));
    EXPECT_TRUE(refuses([&] { runs_with(side, {}); }, "query sequences must be in order"));
  }
}

TEST(Execute, NamesTheTensorThatASequenceOutgrows) {
  const Side side{.boundaries = {0, 4, 10}};
  ForwardProblem problem;
  problem.sequences = {.batch_size = 2, .queries = side.layout(), .keys = side.layout()};
  const CountingPlan plan;
  const auto run = [&] { api::execute(problem, plan, {}); };
  problem.features = Features::ragged | Features::dense_mask;
  problem.dense_mask_shape = {.queries = 6, .keys = 6};
  problem.sequences.queries.longest = problem.sequences.keys.longest = 6;
  run();
  problem.mask.columns = {.heads = 1, .keys = 5};
  problem.sequences.keys.longest = 5;
  EXPECT_TRUE(refuses(
      run, "column_mask covers 5 rows of k, but must cover the 6 that cu_seqlens_k gives sequence 1"));
  problem.bias[1] = {.given = true, .shape = {.queries = 3}};
  problem.sequences.queries.longest = 3;
  EXPECT_TRUE(refuses(run, "bias[1] covers 3 rows of q, but must cover the 4"));
  EXPECT_EQ(plan.runs(), 1);
}

TEST(Explain, ListsFeaturesAndGradients) {
  using enum Features;
  BackwardProblem problem{{.features = band | softcap | alibi | sqrt_distance | bias | dropout,
                           .mask = {.band = {.right = 0}},
                           .score = {.softcap = 2.5F},
                           .dropout = {.threshold = 6656}}};
  problem.bias[0] = {.given = true, .shape = {.heads = 4, .keys = 9}};
  problem.grad_bias[0].given = true;
  EXPECT_THAT(api::explain(problem, CountingPlan()),
              testing::HasSubstr("features: causal; softcap 2.5; alibi_slopes, sqrt distance; "
                                 "bias float32 [1, 4, 1, 9]; dropout with probability 6656/65536\n"
                                 "gradients: q, k, v, bias\n"));
}

TEST(Explain, HeadsThePlanWithTheBackendShapesAndWorkspace) {
  const Side queries{.boundaries = {0, 4, 10}};
  const Side keys{.lengths = {1, 2}};
  const BackwardProblem problem{
      {.query_heads = 4,
       .key_heads = 2,
       .head_size = 192,
       .value_size = 128,
       .sequences = {.batch_size = 2, .queries = queries.layout(), .keys = keys.layout()}}};
  EXPECT_EQ(api::explain(problem, CountingPlan(512)),
            "back end: cpu, because q is on the CPU\n"
            "backward: float32, batch 2, 10 packed queries, up to 10 keys, Hq=4, Hk=2, D=192, Dv=128\n"
            "workspace: 512 bytes\n"
            "counts its runs\n");
}

}  // namespace
}  // namespace foveal::core
