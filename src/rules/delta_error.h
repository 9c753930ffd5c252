// delta = dO . O has the rounding error of O, which is common to all of a row's dS. A tensor that a score
// function shares among a row's keys collects it in full, while the true terms cancel. So the backward first
// finds that error, from the row's sums over its keys.
#pragma once

#include "rules/portable.h"

namespace foveal::rules {

struct RowTotals {
  /// Of P, before dropout.
  float weight = 0;
  /// Of dS.
  float gradient = 0;
};

/// What delta lacks. With the true one, the row's dS and the sink's -P_sink * delta add up to dLSE. That does
/// not hold if the LSE also covers keys outside this call, as in a ring, which the weights show. Where P is
/// exp2(... - scaled_lse), they also have the rounding of that number.
FOVEAL_PORTABLE float delta_error(RowTotals totals, float sink_weight, float delta, float grad_lse,
                                  float scaled_lse = 0) {
  const float tolerance = 0x1p-20F * clamped(greater(scaled_lse, -scaled_lse), 16.0F, 1024.0F);
  const float missing = 1 - totals.weight - sink_weight;
  const bool has_all_keys = greater(missing, -missing) < tolerance;
  return has_all_keys ? totals.gradient - sink_weight * delta - grad_lse : 0;
}

}  // namespace foveal::rules
