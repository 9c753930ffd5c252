// The Evoformer kernels, for calls with two batch axes whose sequences share a pair bias.
#pragma once

#include "cuda/families/family.h"

namespace foveal::cuda::evoformer {

extern const Family kFamily;

}  // namespace foveal::cuda::evoformer
