#include "cuda/families/sm90/stored/plan.h"

namespace foveal::cuda::sm90::stored {
namespace {

constexpr KernelTemplate kProduct{"foveal_backward_dq_product", "kernels/families/sm90/stored/product.cuh",
                                  "sm90::stored::Product"};

constexpr KernelTemplate kBiasGradient{"foveal_stored_bias_gradient",
                                       "kernels/families/sm90/stored/bias_gradient.cuh",
                                       "sm90::stored::BiasGradient"};

PlannedLayout reserve_panels(LaunchPlan& plan, const Room& room, const Portions& portions) {
  return {plan.reserve(portions.heads * room.panel_bytes), portions, room.tiles, room.row_panels};
}

Cleared reserve_panel_and_states(LaunchPlan& plan, const Portions& portions) {
  const std::size_t bytes = kernels::kPanelBytes + 2 * sizeof(ScheduleState) * portions.count();
  return {plan.reserve(bytes), static_cast<i64>(bytes)};
}

Address reserve_sums(LaunchPlan& plan, const Room& room, const Portions& portions) {
  return room.sum_bytes > 0 ? plan.reserve(portions.heads * room.sum_bytes) : Address{};
}

bool is_in_fours(const core::OutputBroadcast& gradient) {
  const auto& [outer, inner, head, query, key] = gradient.strides;
  const auto first =
      static_cast<i64>(reinterpret_cast<std::uintptr_t>(gradient.data) / core::size_of(gradient.dtype));
  return key == 1 && (first | outer | inner | head | query | gradient.shape.keys) % 4 == 0;
}

}  // namespace

StoredPlan::StoredPlan(LaunchPlan& plan, const core::BackwardProblem& problem, const DeviceInfo& device,
                       const StoredTiling& tiling)
    : tiling_(tiling),
      layout_(reserve_panels(plan, tiling.room, tiling.portions)),
      zeros_(reserve_panel_and_states(plan, tiling.portions)),
      sums_(reserve_sums(plan, tiling.room, tiling.portions)),
      schedule_(
          plan_schedule(plan, problem, device, tiling.product, {plan, problem, tiling.product}, limits(1))) {
  plan.note([portions = tiling.portions] {
    return fmt::format(
        "portions of stored dS: {}, each with {} of {} key heads and 1 of every {} tiles of keys",
        portions.count(), portions.heads, portions.all_heads, portions.tile_stride);
  });
}

ScheduleLimits StoredPlan::limits(int kernel) const {
  Address states = zeros_.address;
  states.offset += kernels::kPanelBytes + kernel * sizeof(ScheduleState) * tiling_.portions.count();
  return {.portions = PlannedPortions{tiling_.portions, states}};
}

void StoredPlan::launch_readers(LaunchPlan& plan, const core::BackwardProblem& problem, const DeviceTensor& k,
                                const DeviceTensor& grad_q) const {
  for (const core::OutputBroadcast& gradient : problem.grad_bias) {
    if (gradient.given) launch_bias_gradient(plan, problem, gradient);
  }
  // It comes last, since it lets dS go from L2.
  launch_product(plan, problem, k, grad_q);
}

void StoredPlan::launch_bias_gradient(LaunchPlan& plan, const core::BackwardProblem& problem,
                                      const core::OutputBroadcast& gradient) const {
  constexpr int kThreads = kernels::kPanelBytes / 16;
  const int members = tiling_.portions.batch_first ? problem.sequences.batch_size : 1;
  const auto planes = [members, group_size = problem.group_size()](int key_heads) {
    return key_heads / members * group_size;
  };
  const kernels::Layout first = layout_.in(nullptr, 0);
  const i64 blocks = i64{planes(first.portion.heads)} * first.tiles * tiling_.tile.strips() *
                     ceil_div(gradient.shape.queries, kernels::kBiasPanels * kernels::kPanelQueries);
  KernelConfig config;
  config.type("Element", problem.element()).type("Result", gradient.dtype);
  plan.launch(
      config.instantiate(kBiasGradient, kThreads), {blocks, kThreads},
      [=, *this, sequence = problem.sequences[0], band = problem.mask.band](void* workspace, int portion) {
        const kernels::Layout layout = layout_.in(workspace, portion);
        return foveal::sm90::BiasGradientParams{.sequence = sequence,
                                                .band = band,
                                                .tile = tiling_.tile,
                                                .stored = layout,
                                                .members = members,
                                                .first_plane = planes(layout.portion.first_head),
                                                .planes = planes(layout.portion.heads),
                                                .gradient = broadcast_tensor(gradient),
                                                .shape = gradient.shape,
                                                .stores_fours = is_in_fours(gradient)};
      });
}

void StoredPlan::launch_product(LaunchPlan& plan, const core::BackwardProblem& problem, const DeviceTensor& k,
                                const DeviceTensor& grad_q) const {
  const Tiling& product = tiling_.product;
  KernelConfig config = mask_config(problem, product);
  config.type("Element", problem.element())
      .type("Result", problem.grad_q.dtype)
      .type("MaskFunction", "NoFunction")
      .flag("kRegular", true)
      .flag("kListed", false)
      .flag("kQuantised", false)
      .number("kProducerWarps", 1)
      .number("kHeadSize", compiled_size(problem.head_size))
      .number("kStages", product.streamed_stages)
      .number("kStoredKeys", tiling_.tile.keys)
      .number("kStoredQueries", tiling_.tile.queries);
  plan.note([*this] { return schedule_.describe(kProduct.entry, tiling_.product); });
  const int threads = 128 * (product.queries / kWarpgroupRows + 1);
  plan.launch(config.instantiate(kProduct, threads), {schedule_.blocks, threads, foveal::sm90::kSharedBytes},
              [*this, k, grad_q, attention = attention_of(problem)](void* workspace, int portion) {
                return foveal::sm90::ProductParams{.k = tile_source(k, kernels::kPanelKeys, workspace),
                                                   .attention = attention,
                                                   .schedule = schedule_.in(workspace, portion),
                                                   .stored = layout_.in(workspace, portion),
                                                   .zeros = zeros_.address.in(workspace),
                                                   .sums = sums_.in(workspace),
                                                   .grad_q = grad_q.in(workspace)};
              });
}

}  // namespace foveal::cuda::sm90::stored
