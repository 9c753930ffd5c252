// The gradient of a bias that varies by head, query and key, from one Portion's stored dS. That is dS itself,
// or its sum over the batch, in a fixed order. A block takes one strip of keys and a few panels of queries.
#pragma once

#include "kernels/families/sm90/params.h"
#include "kernels/ptx/streaming.cuh"
#include "kernels/schedule/search.cuh"

namespace foveal::sm90::stored {

template <class Config>
concept BiasGradientConfig = requires {
  typename Config::Element;  // The dtype of dS.
  typename Config::Result;   // That of the gradient.
};

template <BiasGradientConfig Config>
struct BiasGradient {
  using Params = BiasGradientParams;
  using Result = typename Config::Result;

  /// Each has 16 bytes of a panel.
  static constexpr int kThreads = kPanelBytes / 16;
  static constexpr int kQueries = kBiasPanels * kPanelQueries;

  FOVEAL_DEVICE static void run(const Params& params) {
    ptx::follow_previous_kernel();
    const Layout& layout = params.stored;
    const int strips = params.tile.strips();
    Unravel<u32> unravel{blockIdx.x};
    const int strip = unravel(strips);
    const int number = unravel(layout.tiles);
    const int first_panel = unravel(ceil_div(params.shape.queries, kQueries)) * kBiasPanels;
    const int plane = static_cast<int>(unravel.rest);
    if (plane >= params.planes) return;

    const int tile = layout.portion.tile(number);
    const Interval stored = params.tile.panels({params.band, params.sequence}, tile);
    const int origin = layout.origin(number, stored, strips) + strip * layout.row_panels + first_panel;
    float sums[kBiasPanels][8] = {};
#pragma unroll 2
    for (int member = 0; member < params.members; ++member) {
      const int first = (plane * params.members + member) * layout.head_panels(strips) + origin;
      FourWords pieces[kBiasPanels] = {};
      FOVEAL_UNROLL
      for (int panel = 0; panel < kBiasPanels; ++panel) {
        if (stored.contains(first_panel + panel))
          pieces[panel] = reinterpret_cast<const FourWords*>(layout.panel(first + panel))[threadIdx.x];
      }
      FOVEAL_UNROLL
      for (int i = 0; i < 8 * kBiasPanels; ++i)
        sums[i / 8][i % 8] += ptx::element_of<typename Config::Element>(pieces[i / 8], i % 8);
    }
    store(params, params.first_plane + plane, first_panel * kPanelQueries,
          tile * params.tile.keys + strip * kPanelKeys, sums);
  }

 private:
  /// A panel's rows are keys and the gradient's are queries, so the sums turn in shared memory.
  FOVEAL_DEVICE static void store(const Params& params, int plane, int first_query, int first_key,
                                  const float (&sums)[kBiasPanels][8]) {
    __shared__ __align__(16) float turned[kQueries][kPanelKeys + 4];
    const int row = ptx::thread_index() / 4;
    // Undoes the swizzle of SharedTile.
    const int piece = (ptx::thread_index() ^ row / 2) % 4;
    FOVEAL_UNROLL
    for (int i = 0; i < 8 * kBiasPanels; ++i)
      turned[i / 8 * kPanelQueries + query_at(8 * piece) + query_at(i % 8)][row] = sums[i / 8][i % 8];
    __syncthreads();

    const rules::BroadcastShape& shape = params.shape;
    const rules::BroadcastStrides& strides = params.gradient.strides;
    const int entry = plane / shape.heads;
    Result* const corner =
        params.gradient.head<Result>({.outer = entry / shape.inner, .inner = entry % shape.inner},
                                     plane % shape.heads) +
        first_query * strides.query + first_key * strides.key;
    // A thread stores that many adjacent keys at once.
    const auto store_runs = [&]<int kRun>() {
      const int key = ptx::thread_index() * kRun % kPanelKeys;
      FOVEAL_UNROLL
      for (int first = 0; first < kQueries; first += kThreads * kRun / kPanelKeys) {
        const int query = first + ptx::thread_index() * kRun / kPanelKeys;
        if (first_query + query >= shape.queries || first_key + key >= shape.keys) return;
        Vector<Result, kRun> run;
        FOVEAL_UNROLL
        for (int i = 0; i < kRun; ++i) run.values[i] = ptx::narrow<Result>(turned[query][key + i]);
        *reinterpret_cast<Vector<Result, kRun>*>(corner + query * strides.query + key * strides.key) = run;
      }
    };
    params.stores_fours ? store_runs.template operator()<4>() : store_runs.template operator()<1>();
  }
};

}  // namespace foveal::sm90::stored
