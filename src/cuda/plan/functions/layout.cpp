#include "cuda/plan/functions/layout.h"

#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "core/functions/node_range.h"
#include "core/text.h"

namespace foveal::cuda {
namespace {

using rules::Operation;
using rules::Range;

static_assert(Captures::kTensors == kMaxCapturedTensors);

/// Small calls count as larger ones, so that they share their kernels. A tile may reach past the end.
Range positions_below(int count) { return {0, greater(count, 4096) + 256}; }

i64 stride_in_bytes(const TensorView& tensor, std::size_t axis) {
  return tensor.shape[axis] > 1 ? tensor.strides[axis] * static_cast<i64>(core::size_of(tensor.dtype)) : 0;
}

template <class T>
int write(Captures& captures, int offset, const T& value) {
  std::memcpy(captures.bytes + offset, static_cast<const void*>(&value), sizeof(value));
  return offset + int{sizeof(value)};
}

template <class Size>
void write_tensor(Captures& captures, int offset, const TensorView& tensor) {
  offset = write(captures, offset, tensor.data);
  for (std::size_t axis = 0; axis < tensor.rank; ++axis)
    offset = write(captures, offset,
                   CapturedAxis<Size>{static_cast<Size>(tensor.shape[axis]),
                                      static_cast<Size>(stride_in_bytes(tensor, axis))});
}

}  // namespace

FunctionLayout::FunctionLayout(const core::Problem& problem, core::Role role)
    : function_(*(role == core::Role::score ? problem.score_function : problem.mask_function)),
      ranges_(graph_.size()),
      offsets_(graph_.size()) {
  // The mask's come first, so that its classifier is the same beside any score function.
  if (role == core::Role::score && problem.mask_function != nullptr)
    end_ = FunctionLayout(problem, core::Role::mask).end_;
  for (const int node : function_.program.backward_steps) {
    ranges_[node] = find_range(problem, node);
    offsets_[node] = place(node);
  }
  if (end_ > Captures::kBytes) {
    core::refuse(
        "the numbers and tensors that {} reads bring a kernel's arguments to {} bytes, but a GPU has room "
        "for {}; "
        "put the numbers in one tensor",
        name_of(role), end_, Captures::kBytes);
  }
}

Range FunctionLayout::find_range(const core::Problem& problem, int node) const {
  const core::Node& own = graph_[node];
  if (own.is_real()) return {};
  const auto of_lookup = [&](DType dtype) {
    return dtype == DType::int32   ? Range::of_int32()
           : dtype == DType::uint8 ? Range{0, 255}
                                   : core::range_of_type(own);
  };
  // clang-format off
  switch (own.operation) {
    case Operation::batch:   return positions_below(problem.sequences.batch_size);
    case Operation::head:    return positions_below(problem.query_heads);
    case Operation::query:   return positions_below(problem.sequences.queries.most_rows());
    case Operation::key:     return positions_below(problem.sequences.keys.most_rows());
    case Operation::integer: return Range::only(function_.integers[own.argument]);
    case Operation::literal: return Range::only(static_cast<i64>(own.literal));
    case Operation::lookup:  return of_lookup(function_.tensors[own.argument].dtype);
    default:                 return core::range_of(graph_, node, ranges_);
  }
  // clang-format on
}

bool FunctionLayout::has_divisor(int node) const {
  const core::Node& own = graph_[node];
  if (own.is_real() || (own.operation != Operation::floor_div && own.operation != Operation::remainder))
    return false;
  const int divisor = own.operands[1];
  return is_narrow(own.operands[0]) && is_narrow(divisor) && graph_[divisor].reads == 0 &&
         graph_[divisor].operation != Operation::literal && ranges_[divisor].is_single() &&
         ranges_[divisor].low > 0;
}

bool FunctionLayout::is_huge(int tensor) const {
  const TensorView& view = function_.tensors[tensor];
  i64 largest = core::element_count(view);
  for (std::size_t axis = 0; axis < view.rank; ++axis)
    largest = std::max({largest, i64{view.shape[axis]}, std::abs(stride_in_bytes(view, axis))});
  return !Range::only(largest).fits(31);
}

int FunctionLayout::take(int bytes, int alignment) {
  end_ = round_up(end_, alignment) + bytes;
  return end_ - bytes;
}

int FunctionLayout::place(int node) {
  const core::Node& own = graph_[node];
  if (own.operation == Operation::real) return take(4, 4);
  if (own.operation == Operation::integer) return is_narrow(node) ? take(4, 4) : take(8, 8);
  if (has_divisor(node)) return take(sizeof(Divisor), alignof(Divisor));
  if (own.operation != Operation::lookup) return 0;
  for (const int earlier : function_.program.backward_steps) {
    if (earlier < node && graph_[earlier].operation == Operation::lookup &&
        graph_[earlier].argument == own.argument)
      return offsets_[earlier];
  }
  const std::size_t axis_bytes =
      is_huge(own.argument) ? sizeof(CapturedAxis<i64>) : sizeof(CapturedAxis<int>);
  return take(static_cast<int>(sizeof(void*) + own.operands.size() * axis_bytes), alignof(void*));
}

std::string FunctionLayout::key() const {
  std::string key = fmt::format("{} {}", fmt::ptr(&function_.program), end_);
  for (const int node : function_.program.backward_steps)
    key += has_divisor(node) ? 'd' : '-', key += is_narrow(node) ? 'n' : 'w',
        key += static_cast<char>(offsets_[node] / 4);
  for (int tensor = 0; tensor < std::ssize(function_.tensors); ++tensor)
    key += static_cast<char>(function_.tensors[tensor].dtype), key += is_huge(tensor) ? 'h' : '-';
  return key;
}

void FunctionLayout::fill(Captures& captures) const {
  for (const int node : function_.program.backward_steps) {
    const core::Node& own = graph_[node];
    const int at = offsets_[node];
    if (own.operation == Operation::real) {
      write(captures, at, function_.floats[own.argument]);
    } else if (own.operation == Operation::integer) {
      const i64 value = ranges_[node].low;
      is_narrow(node) ? write(captures, at, static_cast<int>(value)) : write(captures, at, value);
    } else if (has_divisor(node)) {
      write(captures, at, Divisor(static_cast<int>(ranges_[own.operands[1]].low)));
    } else if (own.operation == Operation::lookup) {
      (is_huge(own.argument) ? write_tensor<i64> : write_tensor<int>)(captures, at,
                                                                      function_.tensors[own.argument]);
    }
  }
}

Captures captures_of(const core::Problem& problem) {
  Captures captures;
  if (problem.mask_function != nullptr) FunctionLayout(problem, core::Role::mask).fill(captures);
  if (problem.score_function != nullptr) FunctionLayout(problem, core::Role::score).fill(captures);
  return captures;
}

}  // namespace foveal::cuda
