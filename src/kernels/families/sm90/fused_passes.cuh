// The fused preprocess and dQ postprocess. As kernels of their own, these passes only move memory, while the
// dK/dV kernel moves little. So its two spare warps do most of their work under its products:
//
//   preprocess    delta = rowsum(dO * O), and zeros for the sums of dQ, ahead of the blocks that need them
//   postprocess   dQ = scale * its sums, once every tile of keys has added to them
//
// This cannot deadlock if some blocks are not running, as when the GPU is shared. Only a running warp claims
// a task, and preprocessing never waits, so a producer's records will come, from its own block if need be.
// A block that has no items left stops postprocessing, and leaves the rest to passes/postprocess_dq.cuh.
#pragma once

#include "kernels/backward/delta.cuh"
#include "kernels/backward/grad_q_tile.cuh"
#include "kernels/backward/query_stats.cuh"
#include "kernels/families/sm90/skeleton.cuh"
#include "kernels/ptx/counter.cuh"

namespace foveal::sm90 {

/// For sequences of equal lengths, if the call has a FusedPassState. Tasks are numbered group by group, as
/// the schedule's items are.
template <class Config>
class FusedPasses {
 public:
  FOVEAL_DEVICE explicit FusedPasses(const DkDvParams& params)
      : params_(params), attention_(params.attention), state_(params.workspace.fused_passes) {}

  /// A spare warp's life. All preprocessing comes first. `retired` ends its first phase when the block has no
  /// work left.
  FOVEAL_DEVICE void run(const ptx::Mbarrier& retired) const {
    if (state_.groups == nullptr) return;
    const int records = attention_.sequences.batch_size * attention_.query_heads * tiles();
    for (;;) {
      const int claimed = ptx::value_of_lane(ptx::lane() == 0 ? atomicAdd(state_.claimed, 1) : 0, 0);
      const int number = state_.preprocessed_groups * records_in_group() + claimed;
      const bool preprocesses = number < records;
      if (!preprocesses && number - records >= records) return;
      const Task task = find(preprocesses ? number : number - records);
      if (preprocesses) {
        preprocess(task);
      } else if (!postprocess(task, retired)) {
        return;
      }
    }
  }

  /// The producer calls this before an item's first step.
  FOVEAL_DEVICE void await_preprocessed(const Work& work) const {
    if (state_.groups != nullptr) await_preprocessed(group_of(work));
  }

  /// Each consumer warp calls this after each item. A group with a split tile is left to the postprocess
  /// kernel.
  FOVEAL_DEVICE void report_finished(const Work& work) const {
    if (state_.groups == nullptr || work.part.count > 1) return;
    ptx::wait_stores();
    if (ptx::elect_one()) ptx::count_up(&state_.groups[group_of(work)].finished_warps);
  }

 private:
  static constexpr int kQueries = Config::kTileQueries;
  static_assert(kQueries % ptx::kWarpSize == 0);
  /// What a spare warp has for data in flight.
  static constexpr int kRegisters = 10;
  static constexpr int kStoredColumns = 32;
  /// Nanoseconds between looks at a counter.
  static constexpr u32 kPause = 1000;

  struct Task {
    rules::Sequence sequence;
    int head;
    int first_row;
    int group;
    int record;
  };

  [[nodiscard]] FOVEAL_DEVICE int tiles() const {
    return ceil_div(attention_.sequences.queries.rows, kQueries);
  }
  [[nodiscard]] FOVEAL_DEVICE int records_in_group() const { return tiles() * attention_.group_size; }

  [[nodiscard]] FOVEAL_DEVICE int group_of(const Work& work) const {
    return FusedPassState::group(params_.schedule.heads, work.sequence.batch, work.head);
  }

  [[nodiscard]] FOVEAL_DEVICE Task find(int number) const {
    const rules::Sequences& sequences = attention_.sequences;
    const int tile = number % tiles();
    const int head = number / tiles() % attention_.query_heads;
    const int batch = number / tiles() / attention_.query_heads;
    const rules::Sequence sequence{.batch = batch,
                                   .outer = batch / sequences.inner_size,
                                   .inner = batch % sequences.inner_size,
                                   .queries = {0, sequences.queries.rows}};
    return {.sequence = sequence,
            .head = head,
            .first_row = tile * kQueries,
            .group = number / records_in_group(),
            .record = BackwardWorkspace::record<kQueries>(attention_, sequence, head, tile * kQueries)};
  }

  FOVEAL_DEVICE void await_preprocessed(int group) const {
    if (group < state_.preprocessed_groups) return;
    while (ptx::any_lane(ptx::read_count(&state_.groups[group].preprocessed_records) < records_in_group()))
      ptx::sleep(kPause);
    ptx::fence_global_async_proxy();
  }

  FOVEAL_DEVICE void preprocess(const Task& task) const {
    const TermSources& sources = params_.term_sources;
    auto* sums =
        reinterpret_cast<Vector<float, 4>*>(&params_.workspace.grad_q_sums[task.record]) + ptx::lane();
#pragma unroll 8
    for (u32 i = 0; i < sizeof(GradQSums) / 16; i += ptx::kWarpSize) sums[i] = {};

    bool huge = false;
    FOVEAL_NO_UNROLL
    for (int first = 0; first < kQueries; first += ptx::kWarpSize) {
      // A quad multiplies four rows in turn, and each of its lanes keeps one.
      float delta = 0;
      FOVEAL_NO_UNROLL
      for (int row = 0; row < 4; ++row) {
        float deltas[1];
        compute_deltas<Config, kRegisters>(deltas, sources, attention_.dropout, task.sequence, task.head,
                                           task.first_row + first + 8 * row + row_in_warp());
        if (row == lane_in_quad()) delta = deltas[0];
      }
      const int query = first + 8 * lane_in_quad() + row_in_warp();
      const auto stats = QueryStats::read_in_quad<4>(sources, task.sequence, task.head,
                                                     task.first_row + first + row_in_warp());
      params_.workspace.query_terms<kQueries>(task.record).set(query, stats.terms(delta));
      huge |= stats.is_huge();
    }
    params_.workspace.query_terms<kQueries>(task.record).set_any_huge(ptx::any_lane(huge));

    // TMA is the next to touch all this.
    ptx::fence_global_async_proxy();
    ptx::sync_warp();
    if (ptx::elect_one()) ptx::count_up(&state_.groups[task.group].preprocessed_records);
  }

  /// Returns false if it gave up, so as not to keep the block waiting.
  [[nodiscard]] FOVEAL_DEVICE bool postprocess(const Task& task, const ptx::Mbarrier& retired) const {
    const auto is_too_late = [&] { return ptx::any_lane(retired.has_ended(0)); };
    const int warps_in_group = params_.schedule.tiles * GradQSums::kWarps;
    while (ptx::any_lane(ptx::read_count(&state_.groups[task.group].finished_warps) < warps_in_group)) {
      if (is_too_late()) return false;
      ptx::sleep(kPause);
    }
    // No producer has waited for a group in which nothing is visible.
    await_preprocessed(task.group);
    const GradQSums& sums = params_.workspace.grad_q_sums[task.record];
    const GradQTile<Config> tile(params_.grad_q, task.sequence, task.head, task.first_row);
    FOVEAL_NO_UNROLL
    for (int strip = 0; strip < GradQSums::kWarps; ++strip) {
      if (is_too_late()) return false;
      tile.template store<kStoredColumns>(sums, strip, attention_.score.scale);
    }
    state_.postprocessed[task.record] = 1;
    return true;
  }

  const DkDvParams& params_;
  const Attention& attention_;
  const FusedPassState& state_;
};

}  // namespace foveal::sm90
