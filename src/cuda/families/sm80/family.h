// The kernels for every GPU from Ampere on: mma.sync and cp.async.
#pragma once

#include "cuda/families/family.h"

namespace foveal::cuda::sm80 {

extern const Family kFamily;

}  // namespace foveal::cuda::sm80
