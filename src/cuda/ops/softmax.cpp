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
using softmax::kMaxBlockThreads, softmax::RowTiling;
using Offsets = rules::SoftmaxOffsets;

constexpr KernelTemplate kForward{"foveal_softmax_forward", "kernels/ops/softmax/forward.cuh",
                                  "softmax::Forward"};
constexpr KernelTemplate kBackward{"foveal_softmax_backward", "kernels/ops/softmax/backward.cuh",
                                   "softmax::Backward"};

constexpr int kVectorBytes = 16;
/// A row's body starts on a 32-byte sector, so that no store writes half of one.
constexpr int kSectorVectors = 2;
/// Enough for each key of a fringe to have a thread.
constexpr int kMinFringeThreads = 8;
constexpr int kWarpThreads = 32;
/// Rows of up to half as many threads share a block.
constexpr int kSharedBlockThreads = 128;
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
  const bool adjacent = step.input == 1 && step.result == 1 && (!has_partner || step.partner == 1);
  if (!adjacent && problem.keys > 1) return {};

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

/// A thread's share is the same in bytes whatever the row's length: enough loads in flight to hide their
/// latency, in few enough registers for a full SM.
int held_vectors(const Access& access) { return access.width == 1 ? 8 : 4; }

bool has_clusters(const DeviceInfo& gpu) { return gpu.capability >= 90; }

int bits_to_count(int count) { return static_cast<int>(std::bit_width(static_cast<unsigned>(count - 1))); }

/// At least `threads` for each row.
RowTiling tiling_for(int threads, const Access& access) {
  threads = std::max(threads, access.has_fringe ? kMinFringeThreads : softmax::kMinRowThreads);
  RowTiling tiling;
  if (threads <= kSharedBlockThreads / 2) {
    tiling.thread_bits = bits_to_count(threads);
    tiling.row_threads = 1 << tiling.thread_bits;
    tiling.block_threads = kSharedBlockThreads;
    tiling.block_rows = kSharedBlockThreads / tiling.row_threads;
  } else {
    tiling.cluster_bits = bits_to_count(ceil_div(threads, kMaxBlockThreads));
    tiling.block_threads = round_up(ceil_div(threads, 1 << tiling.cluster_bits), kWarpThreads);
    tiling.thread_bits = bits_to_count(tiling.block_threads);
    tiling.row_threads = tiling.block_threads << tiling.cluster_bits;
  }
  const int warps = ceil_div(tiling.row_threads, kWarpThreads);
  tiling.merging_lanes = std::clamp(1 << bits_to_count(warps), softmax::kMinRowThreads, kWarpThreads);
  tiling.body_alignment = std::min(tiling.row_threads, kSectorVectors * access.width);
  return tiling;
}

/// How far ahead a block prefetches, or 0. Where an SM holds only one or two blocks, it has times with no
/// load in flight. A backward computes so little that two are enough.
int rows_ahead(const SoftmaxProblem& problem, const RowTiling& tiling) {
  if (tiling.block_threads <= kMaxBlockThreads / (problem.backward ? 2 : 3)) return 0;
  constexpr i64 kPrefetchedBytes = 4 << 20;
  const auto row_bytes =
      static_cast<i64>(problem.keys * core::size_of(problem.dtype)) * (problem.backward ? 2 : 1);
  return static_cast<int>(ceil_div(kPrefetchedBytes, row_bytes));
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

KernelConfig config_of(const SoftmaxProblem& problem, const Access& access, bool rereads,
                       const DeviceInfo& gpu) {
  KernelConfig config;
  config.type("Element", problem.dtype)
      .type("Partner", problem.backward ? "Element" : "unsigned char")
      .type("Index", rereads ? "u64" : "u32")
      .flag("kCausal", problem.causal)
      .number("kWidth", access.width)
      .flag("kFringe", access.has_fringe)
      .flag("kInputShifted", access.input_shifted)
      .flag("kPartnerShifted", access.partner_shifted)
      // The loop over chunks needs some registers of its own.
      .number("kVectors", held_vectors(access) - (rereads ? 1 : 0))
      .flag("kClusters", has_clusters(gpu))
      .flag("kRereads", rereads);
  if (!problem.backward) {
    config.flag("kMasked", problem.partner != nullptr).constant("kHiding", name_of(problem.hiding));
  }
  return config;
}

}  // namespace

void plan_softmax(LaunchPlan& plan, const SoftmaxProblem& problem, const DeviceInfo& gpu) {
  Access access = access_of(problem);
  const int wanted_threads = ceil_div(problem.keys / access.width, held_vectors(access));
  const int most_threads = (has_clusters(gpu) ? softmax::kMaxClusterBlocks : 1) * kMaxBlockThreads;
  // The kernel that rereads takes any call, so rare ones need no kernels of their own. Beside a long row, a
  // fringe and a 64-bit index cost nothing.
  const bool rereads = wanted_threads > most_threads ||
                       static_cast<u64>(problem.rows) > softmax::Divisor::kNarrowLimit - kMaxBlockThreads;
  if (rereads && access.width > 1) access.has_fringe = true;
  RowTiling tiling = tiling_for(std::min(wanted_threads, most_threads), access);
  tiling.rows_ahead = rows_ahead(problem, tiling);
  softmax::Params params{.input = problem.input,
                         .partner = problem.partner,
                         .result = problem.result,
                         .rows = static_cast<u64>(problem.rows),
                         .keys = problem.keys,
                         .scale = problem.scale,
                         .diagonal = problem.diagonal,
                         .tiling = tiling,
                         .key_step = problem.key_step};
  order_axes(problem, params);

  const KernelTemplate& kernel = problem.backward ? kBackward : kForward;
  plan.launch(config_of(problem, access, rereads, gpu).instantiate(kernel, kMaxBlockThreads),
              {.blocks = ceil_div<i64>(problem.rows, tiling.block_rows) << tiling.cluster_bits,
               .threads = tiling.block_threads,
               .cluster_blocks = 1 << tiling.cluster_bits},
              [params](void* /*workspace*/) { return params; });
}

}  // namespace foveal::cuda
