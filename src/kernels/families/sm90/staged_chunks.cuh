// Where there is room, the sum of a row's earlier chunks waits in shared memory. Local memory is a trip to
// L2.
#pragma once

#include "kernels/families/sm90/skeleton.cuh"

namespace foveal::sm90 {

/// Reads and writes like a ChunkRoom.
template <class Config>
class StagedChunks {
  struct Stage {
    /// A row of the tile has two threads.
    FourWords chunks[Config::kValueSize / 8][2 * Config::kTileQueries];
  };

 public:
  /// A base for the kernel's Tiles.
  using Tiles = IfPresent<Config::kStagesChunks, Stage>;

  FOVEAL_DEVICE explicit StagedChunks(Tiles& tiles) : tiles_(tiles) {}

  template <class Room>
  FOVEAL_DEVICE auto& or_else(Room& local) const {
    if constexpr (Config::kStagesChunks) {
      return *this;
    } else {
      return local;
    }
  }

  [[nodiscard]] FOVEAL_DEVICE FourWords read(int index) const { return own(index); }
  FOVEAL_DEVICE void write(int index, const FourWords& piece) const { own(index) = piece; }

 private:
  [[nodiscard]] FOVEAL_DEVICE FourWords& own(int index) const {
    return tiles_.chunks[index][ptx::thread_index() - ptx::kWarpgroupSize];
  }

  Tiles& tiles_;
};

}  // namespace foveal::sm90
