// Whether a Hopper backward stores dS, and in which portions.
//
// The dQ kernel works out S and dP again, which makes seven products where five would do. Storing dS saves
// those two, and the atomic additions to a bias's gradient. But it costs a trip through memory, and each
// portion must fill the GPU by itself.
#pragma once

#include "cuda/families/sm90/stored/room.h"
#include "cuda/families/sm90/tiling.h"
#include "cuda/runtime/device.h"

namespace foveal::cuda::sm90::stored {

struct StoredTiling {
  /// The dK/dV kernel's.
  kernels::Tile tile;
  Portions portions;
  Room room;
  Tiling product;
};

/// Whether storing is possible, and pays at some lengths. `of_keys` is the dK/dV kernel's tiling, and `fuses`
/// says whether that kernel would otherwise add up dQ too.
bool is_worth_trying(const core::BackwardProblem& problem, const Tiling& of_keys, bool fuses);

/// For such a call. Returns nothing if storing would not pay at its lengths.
std::optional<StoredTiling> choose_tiling(const core::BackwardProblem& problem, const DeviceInfo& device,
                                          const Tiling& of_keys, bool fuses);

}  // namespace foveal::cuda::sm90::stored
