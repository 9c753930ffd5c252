#include "cuda/families/indexed/family.h"

#include <array>

#include "core/text.h"
#include "cuda/families/indexed/tiling.h"
#include "cuda/plan/key_indices.h"
#include "cuda/plan/split_tiles.h"
#include "kernels/families/indexed/params.h"

namespace foveal::cuda::indexed {
namespace {

namespace kernels = foveal::indexed;

constexpr KernelTemplate kForward{"foveal_indexed_forward", "kernels/families/indexed/forward.cuh",
                                  "indexed::Forward"};
constexpr KernelTemplate kBackward{"foveal_indexed_backward", "kernels/families/indexed/backward.cuh",
                                   "indexed::Backward"};

/// The launches of one pass, around its attention kernel.
class Planner {
 public:
  Planner(LaunchPlan& plan, const core::Problem& problem, const DeviceInfo& device, core::Pass pass)
      : plan_(plan),
        problem_(problem),
        tiling_(choose_tiling(problem, device, pass)),
        q_(stage_queries(plan, problem, Reader::threads)) {}

  [[nodiscard]] KernelConfig config(DType result, const std::array<BiasUse, 2>& biases = {},
                                    int learned_tensors = 0) const {
    KernelConfig config;
    add_score_config(config, problem_, biases, learned_tensors);
    config.type("Element", problem_.element())
        .type("Cached", problem_.k.dtype)
        .type("Result", result)
        .features("kMasks", problem_.features & (kMaskKinds - Features::band))
        .number("kHeadSize", compiled_size(problem_.head_size))
        .number("kValueSize", compiled_size(problem_.value_size))
        .number("kTileHeads", tiling_.heads)
        .number("kTileKeys", tiling_.keys)
        .number("kSlices", tiling_.slices)
        .number("kSliceChannels", tiling_.slice_channels)
        .number("kKeyColumns", tiling_.key_columns)
        .number("kValueColumns", tiling_.value_columns)
        .number("kStages", tiling_.stages)
        .number("kSharedBytes", tiling_.shared_bytes)
        .number("kPieceBytes", piece_bytes(problem_))
        .flag("kTokenBlocks", problem_.has(Features::token_blocks))
        .flag("kTokenScales", problem_.has(Features::token_scales))
        .number("kNarrowChannels", problem_.narrow_size)
        .number("kScaledRun", problem_.scaled_run)
        .flag("kExponentScales", problem_.mixed_keys.scales.dtype == DType::uint8)
        .flag("kTf32", problem_.allow_tf32 && problem_.q.dtype == DType::float32)
        .number("kStrips", 1)
        .flag("kOwnsKeys", false);
    return config;
  }

  /// `make_params(shared, workspace)` completes the arguments that both passes have.
  template <class MakeParams>
  void launch(const KernelTemplate& kernel, const KernelConfig& config, const Findings& findings,
              MakeParams make_params) const {
    const passes::Extent extent = query_extent(problem_);
    const i64 rows = i64{extent.batch_size} * extent.rows;
    const i64 blocks = rows * problem_.key_heads * ceil_div(problem_.group_size(), tiling_.heads);
    plan_.note([tiling = tiling_, entry = kernel.entry, blocks] {
      return fmt::format("{}: tiles of {} heads of one query x {} named keys, {} blocks{}", entry,
                         tiling.heads, tiling.keys, blocks,
                         tiling.value_columns == 0 ? ", v read as part of k" : "");
    });
    const bool mixed = problem_.has(Features::mixed_keys);
    const auto [k, v] = keys_and_values(problem_);
    const kernels::Params known{
        .attention = attention_of(problem_),
        .k = (mixed ? narrow_keys(problem_) : k).in(nullptr),
        .v = v.in(nullptr),
        .tail = key_tails(problem_).in(nullptr),
        .k_scales = scalar_rows(mixed ? problem_.mixed_keys.scales : problem_.k_token_scales),
        .v_scales = scalar_rows(problem_.v_token_scales)};
    plan_.launch(config.instantiate(kernel, tiling_.threads()),
                 {blocks, tiling_.threads(), tiling_.shared_bytes}, [=, q = q_](void* workspace) {
                   kernels::Params shared = known;
                   shared.state = findings.state.in<ScheduleState>(workspace);
                   shared.faults = findings.faults.in<int>(workspace);
                   shared.q = q.in(workspace);
                   return make_params(shared, workspace);
                 });
  }

 private:
  LaunchPlan& plan_;
  const core::Problem& problem_;
  Tiling tiling_;
  DeviceTensor q_;
};

void plan_forward(LaunchPlan& plan, const core::ForwardProblem& problem, const DeviceInfo& device) {
  const Planner planner(plan, problem, device, core::Pass::forward);
  const StagedOutput out(plan, "out", device_tensor(problem.out, query_extent(problem), problem.value_size));
  const PlannedResult result = forward_result(problem, out.target());
  const Findings findings = prepare_indices(plan, problem, device);
  KernelConfig config = planner.config(problem.out.dtype);
  config.flag("kLargestScore", result.largest_score);
  planner.launch(kForward, config, findings, [result](const kernels::Params& shared, void* workspace) {
    return kernels::ForwardParams{shared, result.in(workspace)};
  });
  fill_query_padding(plan, problem, findings, out.target(), result.lse, result.stats);
  out.deliver(plan);
}

void plan_backward(LaunchPlan& plan, const core::BackwardProblem& problem, const DeviceInfo& device) {
  const Planner planner(plan, problem, device, core::Pass::backward);
  BackwardPass pass(plan, problem, device, {.queries = kernels::kRecordQueries});
  const StagedBackward& tensors = pass.tensors();
  const KeySums key_sums(plan, problem, device, tensors);
  pass.preprocess();

  const auto use = [&](int bias) { return BiasUse{.sums = pass.workspace().bias_sums.shape(bias)}; };
  KernelConfig config =
      planner.config(problem.grad_q.dtype, {use(0), use(1)}, pass.workspace().captured_sums.learned());
  config.flag("kCorrectsDelta", problem.corrects_delta());
  planner.launch(
      kBackward, config, key_sums.findings(),
      [=, grad_out = tensors.grad_out, grad_lse = tensors.grad_lse, grad_q = tensors.grad_q.target(),
       arrays = pass.workspace()](const kernels::Params& shared, void* workspace) {
        return kernels::BackwardParams{shared,
                                       grad_out.in(workspace),
                                       grad_lse,
                                       arrays.in(workspace),
                                       grad_q.in(workspace),
                                       key_sums.in(workspace)};
      });
  key_sums.deliver(plan, tensors);
  pass.finish(key_sums.findings());
}

const char* find_obstacle(const core::Problem& problem) {
  if (problem.has(Features::fp8_cache) && piece_bytes(problem) < 16)
    return "each row of an fp8 k and v must be contiguous and a multiple of 16 bytes, and start on one";
  if (!problem.has(Features::mixed_keys)) return nullptr;
  // A warp takes a row at once; see kernels/families/indexed/mixed_keys.cuh.
  const bool fits = problem.q.dtype != DType::float32 && problem.narrow_size <= 512 &&
                    problem.head_size - problem.narrow_size <= 256 &&
                    (problem.scaled_run | problem.head_size | problem.value_size) % 16 == 0;
  if (!fits)
    return "mixed keys need 16-bit queries, sizes that are multiples of 16, and at most 512 + 256 channels";
  return mixed_keys_obstacle(problem);
}

}  // namespace

constexpr Family kFamily{
    .name = "indexed",
    .features = kMaskKinds | kScoreTerms | Features::score_function | Features::ragged | Features::pages |
                Features::fp8_cache | Features::fp8_queries | Features::token_scales | Features::gqa |
                Features::two_batch_axes | Features::bias | Features::sinks | Features::dropout |
                Features::deterministic | Features::batch_invariant | Features::key_indices |
                Features::token_blocks | Features::mixed_keys | Features::largest_score,
    .is_for = [](const core::Problem& problem) { return problem.has(Features::key_indices); },
    .obstacle = find_obstacle,
    .forward = plan_forward,
    .backward = plan_backward};

}  // namespace foveal::cuda::indexed
