#include "cpu/functions/interpreter.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <utility>

#include "cpu/tensors/elements.h"

namespace foveal::cpu {
namespace {

using rules::Operation;

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

[[gnu::always_inline]] inline float on_reals(Operation operation, float a, float b) {
  using enum Operation;
  // clang-format off
  switch (operation) {
    case neg:         return -a;
    case abs:         return std::abs(a);
    case floor:       return std::floor(a);
    case ceil:        return std::ceil(a);
    case round:       return std::nearbyint(a);
    case trunc:       return std::trunc(a);
    case sqrt:        return std::sqrt(a);
    case exp:         return std::exp(a);
    case exp2:        return std::exp2(a);
    case expm1:       return std::expm1(a);
    case log:         return std::log(a);
    case log2:        return std::log2(a);
    case log1p:       return std::log1p(a);
    case tanh:        return std::tanh(a);
    case sigmoid:     return 1 / (1 + std::exp(-a));
    case erf:         return std::erf(a);
    case sin:         return std::sin(a);
    case cos:         return std::cos(a);
    case atan:        return std::atan(a);
    case to_float16:  return Float16::widen(Float16::narrow(a));
    case to_bfloat16: return BFloat16::widen(BFloat16::narrow(a));
    case add:         return a + b;
    case sub:         return a - b;
    case mul:         return a * b;
    case div:         return a / b;
    case remainder:   return rules::with_sign_of_divisor(std::fmod(a, b), b);
    case pow:         return std::pow(a, b);
    case min:         return std::isnan(b) ? b : std::min(a, b);
    case max:         return std::isnan(b) ? b : std::max(a, b);
    default:          return a;
  }
  // clang-format on
}

/// Saturates, as a GPU does.
i64 truncated(float x) {
  using Limits = std::numeric_limits<i64>;
  if (std::abs(x) < 0x1p63F) return static_cast<i64>(x);
  return std::isnan(x) ? 0 : x > 0 ? Limits::max() : Limits::min();
}

/// Calls visit<operation>(), so that each operation gets a loop of its own.
template <class Visit, int... kNumbers>
void with_constant(Operation operation, Visit visit, std::integer_sequence<int, kNumbers...> /*numbers*/) {
  constexpr auto kVisits = std::array{&Visit::template operator()<static_cast<Operation>(kNumbers)>...};
  (visit.*kVisits[static_cast<int>(operation)])();
}

i64 read_integer(const TensorView& tensor, i64 offset) {
  if (tensor.dtype == DType::int64) return static_cast<const std::int64_t*>(tensor.data)[offset];
  if (tensor.dtype == DType::int32) return static_cast<const int*>(tensor.data)[offset];
  const std::uint8_t byte = static_cast<const std::uint8_t*>(tensor.data)[offset];
  return tensor.dtype == DType::boolean ? std::min<i64>(byte, 1) : byte;
}

float read_real(const TensorView& tensor, i64 offset) {
  float value = 0;
  with_element(tensor.dtype, [&]<class Element>(Element) {
    value = Element::widen(static_cast<const typename Element::Stored*>(tensor.data)[offset]);
  });
  return value;
}

}  // namespace

/// Computes the first `count` values of one row of one node.
class Interpreter::Step {
 public:
  Step(Interpreter& values, const core::BoundFunction& function, int node, int row, int count)
      : values_(values),
        function_(function),
        node_(function.program.graph[node]),
        row_(row),
        count_(count),
        reals_(values.reals_.data() + values.places_[node].of_reals(row)),
        integers_(values.integers_.data() + values.places_[node].of_integers(row)) {}

  void compute(const Grid& grid, GridFloats scores) const {
    if (node_.operation == Operation::lookup) return look_up();
    if (node_.operands.empty()) return read_input(grid, scores);
    constexpr int kOperations = static_cast<int>(Operation::where);
    if (node_.operation == Operation::where) return choose();
    with_constant(
        node_.operation, [&]<Operation kOperation>() { apply<kOperation>(); },
        std::make_integer_sequence<int, kOperations>());
  }

  /// Repeats the first value.
  void fill(int width) const {
    if (node_.is_real()) std::fill_n(reals_ + 1, width - 1, *reals_);
    if (has_integers(node_)) std::fill_n(integers_ + 1, width - 1, *integers_);
  }

  static bool has_integers(const core::Node& node) {
    return !node.is_real() || node.operation == Operation::lookup;
  }

 private:
  template <class Number, class Compute>
  void write(Number* to, Compute compute) const {
    for (int at = 0, count = count_; at < count; ++at) to[at] = compute(at);
  }

  void read_input(const Grid& grid, GridFloats scores) const {
    using enum Operation;
    const Operation input = node_.operation;
    if (input == score) {
      std::copy_n(scores.row(row_), count_, reals_);
    } else if (node_.is_real()) {
      *reals_ = input == real ? function_.floats[node_.argument] : static_cast<float>(node_.literal);
    } else if (input == query || input == key) {
      const bool is_row = (input == key) == grid.rows_are_keys;
      write(integers_, [&](int at) { return is_row ? grid.rows[row_] : grid.columns[at]; });
    } else if (input == batch || input == head) {
      *integers_ = input == batch ? grid.batch : grid.head;
    } else {
      *integers_ = input == integer ? function_.integers[node_.argument] : static_cast<i64>(node_.literal);
    }
  }

  /// Outside the tensor, a real is NaN and anything else is 0.
  void look_up() const {
    const TensorView& tensor = function_.tensors[node_.argument];
    std::array<const i64*, kMaxRank> indices{};
    for (std::size_t axis = 0; axis < tensor.rank; ++axis)
      indices[axis] = values_.integers(node_.operands[axis], row_);
    for (int at = 0; at < count_; ++at) {
      i64 offset = 0;
      i64 element = 0;
      for (std::size_t axis = 0; axis < tensor.rank && element >= 0; ++axis) {
        const i64 size = tensor.shape[axis];
        const i64 index = indices[axis][at] < 0 ? indices[axis][at] + size : indices[axis][at];
        element = index >= 0 && index < size ? element * size + index : -1;
        if (element >= 0) offset += index * tensor.strides[axis];
      }
      if (node_.is_real()) reals_[at] = element < 0 ? kNan : read_real(tensor, offset);
      integers_[at] = node_.is_real() ? element : element < 0 ? 0 : read_integer(tensor, offset);
    }
  }

  void choose() const {
    const i64* const condition = values_.integers(node_.operands[0], row_);
    const auto between = [&](auto* to, const auto* a, const auto* b) {
      write(to, [=](int at) { return condition[at] != 0 ? a[at] : b[at]; });
    };
    const int first = node_.operands[1];
    const int second = node_.operands[2];
    node_.is_real() ? between(reals_, values_.reals(first, row_), values_.reals(second, row_))
                    : between(integers_, values_.integers(first, row_), values_.integers(second, row_));
  }

  template <Operation kOperation>
  void apply() const {
    const int first = node_.operands.front();
    const int last = node_.operands.back();
    if (!function_.program.graph[first].is_real()) {
      const i64* const a = values_.integers(first, row_);
      const i64* const b = values_.integers(last, row_);
      if constexpr (kOperation == Operation::to_float32) {
        write(reals_, [=](int at) { return static_cast<float>(a[at]); });
      } else {
        write(integers_, [=](int at) { return rules::Integers<i64>::apply(kOperation, a[at], b[at]); });
      }
      return;
    }
    const float* const a = values_.reals(first, row_);
    const float* const b = values_.reals(last, row_);
    if constexpr (rules::is_comparison(kOperation)) {
      write(integers_, [=](int at) { return rules::compare(kOperation, a[at], b[at]); });
    } else if constexpr (kOperation == Operation::to_int64) {
      write(integers_, [=](int at) { return truncated(a[at]); });
    } else {
      write(reals_, [=](int at) { return on_reals(kOperation, a[at], b[at]); });
    }
  }

  const Interpreter& values_;
  const core::BoundFunction& function_;
  const core::Node& node_;
  int row_;
  int count_;
  float* reals_;
  i64* integers_;
};

void Interpreter::run(const core::BoundFunction& function, std::span<const int> steps, const Grid& grid,
                      GridFloats scores) {
  const core::Graph& graph = function.program.graph;
  const unsigned by_row = core::kReadsScore | (grid.rows_are_keys ? core::kReadsKey : core::kReadsQuery);
  const unsigned by_column = core::kReadsScore | (grid.rows_are_keys ? core::kReadsQuery : core::kReadsKey);
  const auto rows_of = [&](int node) { return graph[node].reads_any(by_row) ? grid.height() : 1; };

  places_.resize(graph.size());
  i64 reals = 0;
  i64 integers = 0;
  for (const int node : steps) {
    places_[node] = {reals, integers, rows_of(node) > 1 ? grid.width() : 0};
    if (graph[node].is_real()) reals += i64{rows_of(node)} * grid.width();
    if (Step::has_integers(graph[node])) integers += i64{rows_of(node)} * grid.width();
  }
  // A step takes both its addresses, though it may write to only one.
  const i64 spare = i64{grid.height()} * grid.width();
  reals_.resize(std::max(std::ssize(reals_), static_cast<std::ptrdiff_t>(reals + spare)));
  integers_.resize(std::max(std::ssize(integers_), static_cast<std::ptrdiff_t>(integers + spare)));

  for (const int node : steps) {
    const bool varies = graph[node].reads_any(by_column);
    for (int row = 0; row < rows_of(node); ++row) {
      const Step step(*this, function, node, row, varies ? grid.width() : 1);
      step.compute(grid, scores);
      if (!varies) step.fill(grid.width());
    }
  }
}

}  // namespace foveal::cpu
