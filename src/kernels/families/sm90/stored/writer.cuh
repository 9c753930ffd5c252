// How the dK/dV kernel stores dS. It goes straight from registers, since shared memory is that kernel's
// limit.
#pragma once

#include "kernels/families/sm90/skeleton.cuh"
#include "kernels/ptx/streaming.cuh"

namespace foveal::sm90::stored {

/// Which query head of the portion this is, in the order of the schedule.
template <class Params>
FOVEAL_DEVICE int head_in_portion(const Params& params, const Work& work, int head) {
  const Attention& attention = params.attention;
  const int batch = work.sequence.batch;
  const int number = params.schedule.batch_first ? head * attention.sequences.batch_size + batch
                                                 : batch * attention.query_heads + head;
  return number - params.stored.portion.first_head * attention.group_size;
}

/// For the producer: the first panel of each of an item's steps.
template <class Config>
class StepPanels {
 public:
  FOVEAL_DEVICE void begin(const DkDvParams& params, const Work& work) {
    const int tile = work.first_row / kTile.keys;
    const Interval own = kTile.panels({params.attention.mask.band, work.sequence}, tile);
    origin_ = params.stored.origin(tile / params.stored.portion.tile_stride, own, kTile.strips());
  }

  [[nodiscard]] FOVEAL_DEVICE int of(const DkDvParams& params, const Work& work, Step step) const {
    return origin_ + head_in_portion(params, work, step.head) * params.stored.head_panels(kTile.strips()) +
           step.first_row / kPanelQueries;
  }

 private:
  static constexpr Tile kTile{Config::kTileKeys, Config::kTileQueries};

  int origin_ = 0;
};

/// A warp writes its 16 keys of a step, whose first panel is `first`.
template <class Element, int kQueries>
FOVEAL_DEVICE void write(const Layout& layout, int first, WarpCoords coords,
                         const Operand<Element, kQueries>& grad_s) {
  using Panel = SharedTile<Element, kPanelKeys, kPanelQueries, kPanelQueries * sizeof(Element)>;
  unsigned char* const own = layout.panel(first + coords.group() * layout.row_panels) +
                             Panel::piece_offset(coords.in_group().row(), lane_in_quad());
  FOVEAL_UNROLL
  for (int panel = 0; panel < kQueries / kPanelQueries; ++panel) {
    const auto& left = grad_s.blocks[2 * panel];
    const auto& right = grad_s.blocks[2 * panel + 1];
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const u32 words[] = {left[half], left[2 + half], right[half], right[2 + half]};
      ptx::write_four_words(own + (panel * kPanelBytes + half * 8 * Panel::kRowBytes), words);
    }
  }
}

}  // namespace foveal::sm90::stored
