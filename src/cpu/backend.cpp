// Runs a problem: cuts it into tasks and hands those to threads, the most costly first.
#include "cpu/backend.h"

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/key_sums.h"
#include "cpu/padding.h"
#include "cpu/parallel.h"
#include "cpu/schedule.h"
#include "cpu/tiling.h"

namespace foveal::cpu {
namespace {

void run_tasks(const core::ForwardProblem& problem, const Kernels& kernels, int threads) {
  std::vector<QueryBlock> blocks = cut_into_blocks(problem, threads);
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
    kernels.forward(problem, blocks[first + within % size], static_cast<int>(within / size));
  });
}

KeySums run_part(const core::BackwardProblem& problem, const Kernels& kernels, const GroupPart& part) {
  KeySums sums(problem, part.keys);
  const int group_size = problem.group_size();
  for (i64 step = part.first_step; step < part.end_step; ++step) {
    const int head = part.group.key_head * group_size + static_cast<int>(step % group_size);
    kernels.backward(problem, part.blocks[step / group_size], head, sums);
  }
  return sums;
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

void run_tasks(const core::BackwardProblem& problem, const Kernels& kernels, int threads) {
  const std::vector<QueryBlock> blocks = cut_into_blocks(problem, threads);
  const std::vector<GroupPart> parts = cut_into_parts(problem, blocks, threads);
  if (parts.empty()) return;
  std::vector<std::size_t> order(parts.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::size_t index) { return std::pair(-parts[index].cost, index); });

  std::vector<KeySums> kept_sums(parts.size());
  parallel_for(std::ssize(parts), parts[order.front()].cost, threads, [&](i64 task) {
    const GroupPart& part = parts[order[task]];
    KeySums sums = run_part(problem, kernels, part);
    if (part.end_step - part.first_step == std::ssize(part.blocks) * problem.group_size()) {
      kernels.store_key_gradients(problem, part.group, keys_of(problem, part.group), {&sums, 1});
    } else {
      kept_sums[order[task]] = std::move(sums);
    }
  });
  join_parts(problem, kernels, parts, kept_sums, threads);
}

/// Refuses what BandRules would ignore.
void check_supported(const core::Problem& problem) {
  const auto refuse_if = [](bool given, const char* option) {
    if (!given) return;
    throw std::invalid_argument(std::string(option) +
                                " is given, but the CPU back end cannot apply it; leave it out");
  };
  refuse_if(problem.column_mask.given(), "column_mask");
  refuse_if(problem.dense_mask.given, "mask");
  refuse_if(problem.score.softcap != 0, "softcap");
  refuse_if(problem.score.alibi != rules::Alibi::none, "alibi_slopes");
  refuse_if(problem.bias[0].given || problem.bias[1].given, "bias");
  refuse_if(problem.sinks.given(), "sinks");
  refuse_if(problem.dropout.given(), "dropout_p");
}

template <class Problem>
class CpuPlan final : public core::Plan {
 public:
  explicit CpuPlan(const Problem& problem) : problem_(problem), kernels_(chosen_kernels()) {
    check_supported(problem);
  }

  /// How much scratch is needed depends on the thread count, so the threads allocate their own.
  [[nodiscard]] std::size_t workspace_bytes() const override { return 0; }

  [[nodiscard]] std::string describe() const override {
    constexpr bool kForward = std::is_same_v<Problem, core::ForwardProblem>;
    std::ostringstream text;
    text << "kernel: " << (kForward ? "forward" : "backward") << " for " << kernels_.name
         << ", computing in fp32\n"
         << "tiles: up to " << largest_block(problem_) << " queries by " << kTileKeys << " keys\n"
         << "threads: "
         << (kForward ? "each takes a block of queries at a time"
                      : "each sums dK and dV of a key head, or of a fixed part of its queries")
         << "\ncopies: none; tiles are read in place, whatever the strides\n";
    return text.str();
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
