#include "cpu/functions/captured_sums.h"

#include <atomic>

#include "cpu/tensors/elements.h"

namespace foveal::cpu {

CapturedSums::CapturedSums(const core::BackwardProblem& problem) : gradients_(problem.grad_captured) {
  for (const std::optional<MutableTensorView>& gradient : gradients_) {
    const i64 count = gradient ? core::element_count(*gradient) : 0;
    OfTensor& sums = sums_.emplace_back();
    problem.has(Features::deterministic) ? sums.exact.resize(count) : sums.rounded.resize(count);
  }
}

void CapturedSums::add(int tensor, i64 element, double term) const {
  if (element < 0) return;
  const auto add_to = [](auto& sum, auto amount) {
    std::atomic_ref(sum).fetch_add(amount, std::memory_order_relaxed);
  };
  OfTensor& sums = sums_[tensor];
  if (sums.exact.empty()) return add_to(sums.rounded[element], term);
  rules::ExactSum::split(static_cast<float>(term),
                         [&](int limb, i64 amount) { add_to(sums.exact[element].limbs[limb], amount); });
}

void CapturedSums::finish() const {
  for (std::size_t tensor = 0; tensor < gradients_.size(); ++tensor) {
    const std::optional<MutableTensorView>& gradient = gradients_[tensor];
    if (!gradient) continue;
    with_element(gradient->dtype, [&]<class Element>(Element) {
      auto* to = static_cast<typename Element::Stored*>(gradient->data);
      for (const double sum : sums_[tensor].rounded) *to++ = Element::narrow(static_cast<float>(sum));
      for (const rules::ExactSum& sum : sums_[tensor].exact) *to++ = Element::narrow(sum.value());
    });
  }
}

}  // namespace foveal::cpu
