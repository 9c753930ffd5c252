// Runs a problem: cuts it into tasks and hands those to threads, the most costly first.
#include "cpu/backend.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <numeric>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/masks/head_mask.h"
#include "cpu/schedule/splits.h"
#include "cpu/schedule/tasks.h"
#include "cpu/schedule/waves.h"
#include "cpu/sums/broadcast_sums.h"
#include "cpu/sums/key_sums.h"
#include "cpu/tensors/float_rows.h"
#include "cpu/tensors/padding.h"
#include "cpu/threads/aligned_floats.h"
#include "cpu/threads/parallel.h"
#include "cpu/tiling.h"

namespace foveal::cpu {
namespace {

void run_blocks(const core::ForwardProblem& problem, const MaskSummary& masks, const Kernels& kernels,
                int threads) {
  std::vector<QueryBlock> blocks = cut_into_blocks(problem, masks, kFewQueries + 1, threads);
  if (blocks.empty()) return;
  std::ranges::sort(blocks, {}, [](const QueryBlock& block) { return std::pair(-block.cost, block.batch); });
  // A bundle of blocks goes head by head before the next begins. In a long sequence the threads then read the
  // same keys at about the same time, and in short ones the heads of a row are read close together.
  constexpr i64 kBundle = 32;
  const i64 heads = problem.query_heads;
  parallel_for(std::ssize(blocks) * heads, blocks.front().cost, threads, [&](i64 task) {
    const i64 first = task / (kBundle * heads) * kBundle;
    const i64 size = std::min<i64>(kBundle, std::ssize(blocks) - first);
    const i64 within = task - first * heads;
    kernels.forward(problem, masks, blocks[first + within % size], static_cast<int>(within / size));
  });
}

void run_decoding(const core::ForwardProblem& problem, const MaskSummary& masks, const Kernels& kernels,
                  int threads) {
  const DecodeSchedule schedule = schedule_decoding(problem, threads);
  const AlignedFloats kept(schedule.kept_floats);
  const auto run_each = [&](const std::vector<DecodeTask>& tasks, auto run) {
    if (tasks.empty()) return;
    parallel_for(std::ssize(tasks), tasks.front().cost, threads, [&](i64 index) { run(tasks[index]); });
  };
  run_each(schedule.tasks,
           [&](const DecodeTask& task) { kernels.decode(problem, masks, task, kept.data()); });
  run_each(schedule.merges,
           [&](const DecodeTask& task) { kernels.merge_splits(problem, task, kept.data()); });
}

/// Under key_indices, queries share no keys, so each is a task for each tile of heads.
void run_indexed(const core::ForwardProblem& problem, const Kernels& kernels, int threads) {
  std::vector<std::pair<int, int>> queries;
  for (int batch = 0; batch < problem.sequences.batch_size; ++batch) {
    for (int query = 0, end = problem.sequences.queries.span(batch).length; query < end; ++query)
      queries.emplace_back(batch, query);
  }
  const int group_size = problem.group_size();
  if (group_size == 0) return;
  const int tiles = ceil_div(group_size, kIndexedHeads);
  const i64 tasks_of_query = i64{problem.key_heads} * tiles;
  const double cost = kScalarCost + (lesser(group_size, kIndexedHeads) + kChannelCost) *
                                        problem.key_indices.count * (problem.head_size + problem.value_size);
  parallel_for(std::ssize(queries) * tasks_of_query, cost, threads, [&](i64 task) {
    const auto [batch, query] = queries[task / tasks_of_query];
    const auto tile = static_cast<int>(task % tasks_of_query);
    const int first = tile / tiles * group_size + tile % tiles * kIndexedHeads;
    kernels.indexed_forward(problem, batch, query,
                            {first, lesser(first + kIndexedHeads, (tile / tiles + 1) * group_size)});
  });
}

void run_tasks(const core::ForwardProblem& problem, const Kernels& kernels, int threads) {
  if (problem.has(Features::key_indices)) return run_indexed(problem, kernels, threads);
  const MaskSummary masks(problem, threads);
  run_blocks(problem, masks, kernels, threads);
  run_decoding(problem, masks, kernels, threads);
}

Interval keys_of(const core::Problem& problem, Group group) {
  return {0, problem.sequences.keys.span(group.batch).length};
}

/// Adds up the parts of the groups that were cut, a tile of keys at a time.
void join_parts(const core::BackwardProblem& problem, const Kernels& kernels,
                std::span<const GroupPart> parts, std::span<const KeySums> sums, int threads) {
  struct Join {
    Group group;
    Interval keys;
    std::span<const KeySums> sums;
  };
  std::vector<Join> joins;
  for (std::size_t first = 0, end = 0; first < parts.size(); first = end) {
    const Group group = parts[first].group;
    while (end < parts.size() && parts[end].group == group) ++end;
    if (end - first == 1) continue;
    const int keys = keys_of(problem, group).end;
    for (int key = 0; key < keys; key += kTileKeys) {
      joins.push_back({group, {key, std::min(key + kTileKeys, keys)}, sums.subspan(first, end - first)});
    }
  }
  const double cost = 1.0 * threads * kTileKeys * (problem.head_size + problem.value_size);
  parallel_for(std::ssize(joins), cost, threads, [&](i64 task) {
    kernels.store_key_gradients(problem, joins[task].group, joins[task].keys, joins[task].sums);
  });
}

class BackwardPass {
 public:
  BackwardPass(const core::BackwardProblem& problem, const Kernels& kernels, int threads)
      : problem_(problem),
        kernels_(kernels),
        threads_(threads),
        masks_(problem, threads),
        waves_(problem, threads),
        tensors_{BroadcastSums(problem, problem.grad_bias[0], waves_, threads),
                 BroadcastSums(problem, problem.grad_bias[1], waves_, threads),
                 BroadcastSums(problem, problem.grad_sinks, waves_, threads)},
        captured_(problem) {}

  void run() const {
    const i64 wave_count = std::max<i64>(std::ssize(waves_.groups()), 1);
    const std::vector<QueryBlock> blocks = cut_into_blocks(problem_, masks_, 1, threads_, wave_count);
    for (const std::vector<Group>& groups : waves_.groups()) {
      run_wave(cut_into_parts(problem_, blocks, groups, waves_.heads_together() || is_indexed(), threads_));
    }
    for (const BroadcastSums& tensor : tensors_) tensor.finish(threads_);
    captured_.finish();
  }

 private:
  /// Two biases and the sinks.
  static constexpr int kTensors = 3;
  using OwnSums = std::array<BroadcastSums::Own, kTensors>;

  [[nodiscard]] bool is_indexed() const { return problem_.has(Features::key_indices); }

  void run_wave(const std::vector<GroupPart>& parts) const {
    std::vector<std::size_t> order(parts.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](std::size_t index) { return std::pair(-parts[index].cost, index); });

    std::vector<KeySums> kept_sums(parts.size());
    std::vector<OwnSums> own_sums(parts.size());
    parallel_for(std::ssize(parts), parts[order.front()].cost, threads_, [&](i64 task) {
      const GroupPart& part = parts[order[task]];
      KeySums sums = run_part(part, own_sums[order[task]]);
      if (part.end_step - part.first_step == std::ssize(part.blocks) * problem_.group_size()) {
        kernels_.store_key_gradients(problem_, part.group, keys_of(problem_, part.group), {&sums, 1});
      } else {
        kept_sums[order[task]] = std::move(sums);
      }
    });
    join_parts(problem_, kernels_, parts, kept_sums, threads_);
    for (std::size_t index = 0; index < parts.size(); ++index) {
      for (int tensor = 0; tensor < kTensors; ++tensor)
        tensors_[tensor].add(parts[index].group, own_sums[index][tensor]);
    }
  }

  KeySums run_part(const GroupPart& part, OwnSums& own) const {
    KeySums sums(problem_, part.group, part.keys);
    for (int tensor = 0; tensor < kTensors; ++tensor) own[tensor] = tensors_[tensor].make_own(part.group);
    const int group_size = problem_.group_size();
    const auto sums_of = [&](int head) {
      const auto target = [&](int tensor) { return tensors_[tensor].target(part.group, head, own[tensor]); };
      return SharedSums{
          .keys = sums, .bias = {target(0), target(1)}, .sinks = target(2), .captured = captured_};
    };
    for (i64 step = part.first_step; step < part.end_step;) {
      const QueryBlock& block = part.blocks[step / group_size];
      const auto member = static_cast<int>(step % group_size);
      const int first = part.group.key_head * group_size + member;
      const int heads = is_indexed() ? lesser(kIndexedHeads, group_size - member) : 1;
      if (is_indexed()) {
        std::vector<SharedSums> of_heads;
        of_heads.reserve(heads);
        for (int head = first; head < first + heads; ++head) of_heads.push_back(sums_of(head));
        kernels_.indexed_backward(problem_, block.batch, block.queries, {first, first + heads}, of_heads);
      } else {
        kernels_.backward(problem_, masks_, block, first, sums_of(first));
      }
      step += heads;
    }
    return sums;
  }

  const core::BackwardProblem& problem_;
  const Kernels& kernels_;
  int threads_;
  MaskSummary masks_;
  Waves waves_;
  std::array<BroadcastSums, kTensors> tensors_;
  CapturedSums captured_;
};

void run_tasks(const core::BackwardProblem& problem, const Kernels& kernels, int threads) {
  BackwardPass(problem, kernels, threads).run();
}

template <class Problem>
class CpuPlan final : public core::Plan {
 public:
  explicit CpuPlan(const Problem& problem) : problem_(problem), kernels_(chosen_kernels()) {}

  /// How much scratch is needed depends on the thread count, so the threads allocate their own.
  [[nodiscard]] std::size_t workspace_bytes() const override { return 0; }

  [[nodiscard]] std::string describe() const override {
    constexpr bool kForward = std::is_same_v<Problem, core::ForwardProblem>;
    if (problem_.has(Features::key_indices)) {
      return fmt::format(
          "kernel: indexed {} for {}, computing in fp32\n"
          "tiles: up to {} heads of one query by {} of the keys that it names\n"
          "copies: none; keys are read in place, whatever the strides\n",
          kForward ? "forward" : "backward", kernels_.name, kIndexedHeads, kTileKeys);
    }
    const rules::Layout& queries = problem_.sequences.queries;
    const std::string decoding = kForward && (queries.ragged() || queries.rows <= kFewQueries)
                                     ? fmt::format(
                                           "decoding: a sequence of up to {} queries reads each key once for "
                                           "{} of its heads, and threads share its keys\n",
                                           kFewQueries, heads_sharing_keys(problem_))
                                     : "";
    return fmt::format(
        "kernel: {} for {}, computing in fp32\n"
        "tiles: up to {} queries by {} keys\n"
        "threads: {}\n"
        "{}copies: none; tiles are read in place, whatever the strides\n",
        kForward ? "forward" : "backward", kernels_.name, largest_block(problem_), kTileKeys,
        kForward ? "each takes a block of queries at a time"
                 : "each sums dK and dV of a key head, or of a fixed part of its queries",
        decoding);
  }

  void run(const Resources& resources) const override {
    const int threads = thread_count(resources);
    fill_padding(problem_, threads);
    run_tasks(problem_, kernels_, threads);
  }

 private:
  Problem problem_;
  const Kernels& kernels_;
};

}  // namespace

std::unique_ptr<core::Plan> make_plan(const core::ForwardProblem& problem) {
  return std::make_unique<CpuPlan<core::ForwardProblem>>(problem);
}

std::unique_ptr<core::Plan> make_plan(const core::BackwardProblem& problem) {
  return std::make_unique<CpuPlan<core::BackwardProblem>>(problem);
}

}  // namespace foveal::cpu
