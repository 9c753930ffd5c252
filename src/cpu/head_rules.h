// The rules for one head of one sequence, bundled into the one type that a kernel is specialised on.
#pragma once

#include "core/problem.h"
#include "rules/dropout.h"
#include "rules/mask.h"
#include "rules/score.h"
#include "rules/sequences.h"

namespace foveal::cpu {

template <class Mask, class Score, class Dropout>
struct HeadRules {
  HeadRules(const core::Problem& problem, const rules::Sequence& sequence, int head)
      : mask(problem.band, sequence), score(problem.score, sequence, head), dropout(sequence, head) {}

  Mask mask;
  Score score;
  Dropout dropout;
};

using BandRules = HeadRules<rules::BandMask, rules::ScaledScore, rules::NoDropout>;

}  // namespace foveal::cpu
