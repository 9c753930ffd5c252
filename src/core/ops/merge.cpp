#include "core/ops/merge.h"

#include <string>

#include "core/checks/arguments.h"
#include "core/checks/dtypes.h"
#include "core/checks/sizes.h"
#include "core/text.h"

namespace foveal::core {
namespace {

using rules::Strides;

Side read_side(const char* name, const TensorView& out) {
  if (out.rank != 3 && out.rank != 4) {
    refuse("{} has shape {}, but must have shape [B, S, H, D] or [total, H, D]", name, shape_of(out));
  }
  const bool packed = out.rank == 3;
  return {
      .batch = packed ? Form{} : Form{} + Axis{"B", read_size(name, out, 0, "batch size"), &Strides::outer},
      .rows = {packed ? "total" : "S", read_size(name, out, out.rank - 3, "row count"), &Strides::row},
      .heads = {"H", read_size(name, out, out.rank - 2, "head count"), &Strides::head}};
}

}  // namespace

PartNames part_names(std::size_t index) {
  static const auto names = [] {
    std::array<std::array<std::string, 2>, kMaxMergeParts> all;
    for (int at = 0; auto& pair : all) {
      pair = {fmt::format("outs[{}]", at), fmt::format("lses[{}]", at)};
      ++at;
    }
    return all;
  }();
  return {names[index][0].c_str(), names[index][1].c_str()};
}

MergeProblem make_problem(std::span<const MergePart> parts, const MutableTensorView& out,
                          const MutableTensorView& lse) {
  if (parts.empty() || parts.size() > kMaxMergeParts) {
    refuse("parts has {} entries, but must have from 1 to {}", parts.size(), kMaxMergeParts);
  }
  const TensorView& first = parts[0].out;
  const char* first_name = part_names(0).out;
  check_is_floating(first_name, first.dtype);
  const Side side = read_side(first_name, first);
  MergeProblem problem{.device = first.device,
                       .batch_size = side.packed() ? 1 : static_cast<int>(side.batch[0].size),
                       .rows = static_cast<int>(side.rows.size),
                       .heads = static_cast<int>(side.heads.size),
                       .head_size = read_size(first_name, first, first.rank - 1, "head size", 1)};
  const Form out_form = side.vectors("D", problem.head_size);
  const Form lse_form = side.batch + side.heads + side.rows;

  Arguments arguments(problem.device, first_name);
  for (const MergePart& part : parts) {
    const PartNames names = part_names(problem.part_count);
    check_is_like(names.out, part.out.dtype, first_name, first.dtype);
    check_is(names.lse, part.lse.dtype, DType::float32);
    problem.parts[problem.part_count++] = {.out = arguments.input(names.out, part.out, out_form),
                                           .lse = arguments.input(names.lse, part.lse, lse_form)};
  }
  check_is_floating("out", out.dtype);
  check_is("lse", lse.dtype, DType::float32);
  problem.out = arguments.output("out", out, out_form);
  problem.lse = arguments.output("lse", lse, lse_form);
  return problem;
}

}  // namespace foveal::core
