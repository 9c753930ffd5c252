// Finds the class of each tile of a dense mask, in the mask's own shape. One block takes one tile.
#pragma once

#include "kernels/passes/params.h"
#include "kernels/ptx/numbers.cuh"
#include "kernels/schedule/search.cuh"

namespace foveal::passes {

template <class /*EmptyConfig*/>
struct ClassifyDense {
  using Params = ClassifyDenseParams;

  FOVEAL_DEVICE static void run(const Params& params) {
    ptx::follow_previous_kernel();
    const rules::BroadcastShape& shape = params.shape;
    const rules::BroadcastStrides& strides = params.mask.strides;
    Unravel<u32> unravel{blockIdx.x};
    const int first_key = unravel(ceil_div(shape.keys, params.tile_keys)) * params.tile_keys;
    const int first_query = unravel(ceil_div(shape.queries, params.tile_queries)) * params.tile_queries;
    const int head = unravel(shape.heads);
    const int inner = unravel(shape.inner);
    const auto* tile =
        params.mask.head<unsigned char>({.outer = unravel(shape.outer), .inner = inner}, head) +
        first_query * strides.query + first_key * strides.key;
    const int queries = lesser(params.tile_queries, shape.queries - first_query);
    const int keys = lesser(params.tile_keys, shape.keys - first_key);

    Seen seen;
    const int pieces = ceil_div(keys, kPiece);
    for (int i = ptx::thread_index(); i < queries * pieces; i += kThreads) {
      const int key = i % pieces * kPiece;
      seen.look(tile + i / pieces * strides.query + key * strides.key, strides.key,
                lesser(kPiece, keys - key));
    }
    const bool any_visible = __syncthreads_or(static_cast<int>(seen.visible)) != 0;
    const bool any_hidden = __syncthreads_or(static_cast<int>(seen.hidden)) != 0;
    if (ptx::thread_index() != 0) return;
    params.classes[blockIdx.x] = !any_visible ? rules::TileClass::hidden
                                 : any_hidden ? rules::TileClass::partial
                                              : rules::TileClass::whole;
  }

 private:
  static constexpr int kPiece = 16;

  struct Seen {
    bool visible = false;
    bool hidden = false;

    FOVEAL_DEVICE void look(const unsigned char* flags, i64 stride, int count) {
      if (stride == 1 && count == kPiece && reinterpret_cast<u64>(flags) % kPiece == 0) {
        const auto words = *reinterpret_cast<const Vector<u32, 4>*>(flags);
        FOVEAL_UNROLL
        for (int i = 0; i < 4; ++i) {
          visible |= words.values[i] != 0;
          hidden |= words.values[i] != 0x01010101;
        }
      } else {
        for (int i = 0; i < count; ++i) (flags[i * stride] != 0 ? visible : hidden) = true;
      }
    }
  };
};

}  // namespace foveal::passes
