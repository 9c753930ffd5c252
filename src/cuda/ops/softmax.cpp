#include "cuda/ops/softmax.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <numeric>

#include "cuda/plan/kernel_config.h"
#include "kernels/ops/softmax/params.h"

namespace foveal::cuda {
namespace {

using core::RowAxis;
using core::SoftmaxProblem;
using Offsets = rules::SoftmaxOffsets;

constexpr KernelTemplate kForward{"foveal_softmax_forward", "kernels/ops/softmax/forward.cuh",
                                  "softmax::Forward"};
constexpr KernelTemplate kBackward{"foveal_softmax_backward", "kernels/ops/softmax/backward.cuh",
                                   "softmax::Backward"};

constexpr int kVectorBytes = 16;
/// A row's body starts on a 32-byte sector, so that no store writes half of one.
constexpr int kSectorVectors = 2;
/// Enough for each key of a fringe to have a thread.
constexpr int kMinRowThreads = 8;
constexpr int kMinBlockThreads = 128;
constexpr int kMaxBlockThreads = 1024;
constexpr int kMaxClusterBlocks = 8;
/// How much of a shared mask is in use at a time.
constexpr int kMaskRunBytes = 1 << 20;

/// How the rows lie against the 16-byte vectors of the result.
struct Access {
  /// Keys to a vector, or 1 if they are not adjacent in some tensor.
  int width = 1;
  bool has_fringe = false;
  bool input_shifted = false;
  bool partner_shifted = false;
};

Access access_of(const SoftmaxProblem& problem) {
  const Offsets& step = problem.key_step;
  const bool has_partner = problem.partner != nullptr;
  if (step.input != 1 || step.result != 1 || (has_partner && step.partner != 1)) return {};

  const int element_bytes = problem.dtype == DType::float32 ? 4 : 2;
  const int width = kVectorBytes / element_bytes;
  const auto position = [](const void* address, int bytes) {
    return static_cast<i64>(reinterpret_cast<std::uintptr_t>(address)) / bytes;
  };
  const Offsets start{.input = position(problem.input, element_bytes),
                      .partner = position(problem.partner, problem.backward ? element_bytes : 1),
                      .result = position(problem.result, element_bytes)};
  const auto in_some_row = [&](auto keys_of) {
    const auto is_off = [&](const Offsets& offsets) { return keys_of(offsets) % width != 0; };
    return is_off(start) || std::ranges::any_of(problem.axes(), is_off, &RowAxis::step);
  };
  return {.width = width,
          .has_fringe = problem.keys % width != 0 || in_some_row([](const Offsets& at) { return at.result; }),
          .input_shifted = in_some_row([](const Offsets& at) { return at.input - at.result; }),
          .partner_shifted =
              has_partner && in_some_row([](const Offsets& at) { return at.partner - at.result; })};
}

/// Who holds a row.
struct RowTiling {
  int vectors = 0;
  int row_threads = 0;
  int block_threads = 0;
  bool rereads = false;

  [[nodiscard]] int blocks() const { return ceil_div(row_threads, block_threads); }
  [[nodiscard]] int rows_in_block() const { return ceil_div(block_threads, row_threads); }
};

/// A thread's share is the same in bytes whatever the row's length: enough loads in flight to hide their
/// latency, in few enough registers for a full SM.
RowTiling choose_tiling(int keys, int width, const DeviceInfo& gpu) {
  const int most_vectors = width == 1 ? 8 : 4;
  const int row_vectors = std::max(keys / width, 1);
  const int most_blocks = gpu.capability >= 90 ? kMaxClusterBlocks : 1;
  const int wanted_threads =
      static_cast<int>(std::bit_ceil(static_cast<unsigned>(ceil_div(row_vectors, most_vectors))));
  const int row_threads = std::clamp(wanted_threads, kMinRowThreads, most_blocks * kMaxBlockThreads);
  const int block_threads = std::clamp(row_threads, kMinBlockThreads, kMaxBlockThreads);
  const bool rereads = wanted_threads > row_threads;
  // The loop over chunks needs some registers of its own.
  return {.vectors = rereads ? most_vectors - 1 : ceil_div(row_vectors, row_threads),
          .row_threads = row_threads,
          .block_threads = block_threads,
          .rereads = rereads};
}

/// Rows that share a mask come in turn, a run of neighbours at a time, so that it stays in L2 between uses.
void order_axes(const SoftmaxProblem& problem, softmax::Params& params) {
  const auto add = [&](const RowAxis& axis) {
    if (axis.size == 1) return;
    params.axes[params.axis_count++] = {softmax::Divisor::of(static_cast<u64>(axis.size)), axis.step};
  };
  const auto shares_mask = [](const RowAxis& axis) { return axis.step.partner == 0; };
  const auto axes = problem.axes();
  const auto most_rows = std::max(kMaskRunBytes / problem.keys, 1);
  if (problem.backward || std::ranges::none_of(axes, shares_mask) || shares_mask(axes.front()) ||
      axes.front().size <= most_rows) {
    std::ranges::for_each(axes, add);
    return;
  }
  const i64 run = std::gcd<i64>(axes.front().size, std::bit_floor(static_cast<unsigned>(most_rows)));
  RowAxis runs{.size = axes.front().size / run};
  runs.step.advance(axes.front().step, run);
  add({.size = run, .step = axes.front().step});
  for (const RowAxis& axis : axes.subspan(1)) {
    if (shares_mask(axis)) add(axis);
  }
  add(runs);
  for (const RowAxis& axis : axes.subspan(1)) {
    if (!shares_mask(axis)) add(axis);
  }
}

const char* name_of(rules::Hiding hiding) {
  if (hiding == rules::Hiding::exact) return "rules::Hiding::exact";
  return hiding == rules::Hiding::megatron ? "rules::Hiding::megatron" : "rules::Hiding::megatron_generic";
}

KernelConfig config_of(const SoftmaxProblem& problem, const Access& access, const RowTiling& tiling) {
  const bool few_rows = static_cast<u64>(problem.rows) <= softmax::Divisor::kNarrowLimit - kMaxBlockThreads;
  KernelConfig config;
  config.type("Element", problem.dtype)
      .type("Partner", problem.backward ? "Element" : "unsigned char")
      .type("Index", few_rows ? "u32" : "u64")
      .flag("kCausal", problem.causal)
      .number("kWidth", access.width)
      .number("kFringe", access.has_fringe ? std::min(tiling.row_threads, kSectorVectors * access.width) : 0)
      .flag("kInputShifted", access.input_shifted)
      .flag("kPartnerShifted", access.partner_shifted)
      .number("kVectors", tiling.vectors)
      .number("kRowThreads", tiling.row_threads)
      .number("kThreads", tiling.block_threads)
      .flag("kRereads", tiling.rereads);
  if (!problem.backward) {
    config.flag("kMasked", problem.partner != nullptr).constant("kHiding", name_of(problem.hiding));
  }
  return config;
}

}  // namespace

void plan_softmax(LaunchPlan& plan, const SoftmaxProblem& problem, const DeviceInfo& gpu) {
  const Access access = access_of(problem);
  const RowTiling tiling = choose_tiling(problem.keys, access.width, gpu);
  softmax::Params params{.input = problem.input,
                         .partner = problem.partner,
                         .result = problem.result,
                         .rows = static_cast<u64>(problem.rows),
                         .keys = problem.keys,
                         .scale = problem.scale,
                         .diagonal = problem.diagonal,
                         .key_step = problem.key_step};
  order_axes(problem, params);

  const int resident_blocks = kMaxBlockThreads / tiling.block_threads;
  plan.launch(
      config_of(problem, access, tiling)
          .instantiate(problem.backward ? kBackward : kForward, tiling.block_threads, resident_blocks),
      {.blocks = ceil_div<i64>(problem.rows, tiling.rows_in_block()) * tiling.blocks(),
       .threads = tiling.block_threads,
       .cluster_blocks = tiling.blocks()},
      [params](void* /*workspace*/) { return params; });
}

}  // namespace foveal::cuda
