// What a back end makes of a problem. The size query, `explain` and the call itself all read the same plan.
#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "core/problem.h"
#include "foveal/foveal.h"

namespace foveal::core {

class Plan {
 public:
  Plan() = default;
  Plan(const Plan&) = delete;
  Plan& operator=(const Plan&) = delete;
  virtual ~Plan() = default;

  [[nodiscard]] virtual std::size_t workspace_bytes() const = 0;
  /// Lines of text for people: kernels, tiles, copies, and why.
  [[nodiscard]] virtual std::string describe() const = 0;
  /// Writes every element of every output.
  virtual void run(const Resources& resources) const = 0;
};

}  // namespace foveal::core
