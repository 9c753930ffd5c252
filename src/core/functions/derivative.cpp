#include "core/functions/derivative.h"

#include <array>
#include <numbers>

namespace foveal::core {
namespace {

class Tangents {
 public:
  Tangents(Graph& graph, int input) : graph_(graph), input_(input), tangents_(graph.size(), zero_) {}

  /// Call it for each node in order.
  int find(int node) { return tangents_[node] = node == input_ ? one_ : chain(node); }

 private:
  using enum Operation;

  int chain(int y) {
    // A copy, since the graph grows.
    const Node node = graph_[y];
    if (!node.is_real() || node.operation == lookup) return zero_;
    if (node.operation == where) return choose(node.operands[0], node.operands[1], node.operands[2]);
    int sum = zero_;
    for (std::size_t at = 0; at < node.operands.size(); ++at) {
      const int tangent = tangents_[node.operands[at]];
      if (tangent == zero_) continue;
      const int a = node.operands.front();
      const int b = node.operands.back();
      // A tie goes to the first operand, as in torch.clamp.
      if (node.operation == min) return choose(apply(le, a, b), a, b);
      if (node.operation == max) return choose(apply(le, b, a), a, b);
      const int slope = node.operands.size() == 1 ? slope_of(node.operation, a, y)
                        : at == 0                 ? by_first(node.operation, a, b)
                                                  : by_second(node.operation, a, b, y);
      const int term = times(slope, tangent);
      sum = sum == zero_ ? term : term == zero_ ? sum : apply(add, sum, term);
    }
    return sum;
  }

  /// dy / dx
  int slope_of(Operation operation, int x, int y) {
    constexpr double kErfSlope = 2 * std::numbers::inv_sqrtpi;
    // clang-format off
    switch (operation) {
      case neg:     return number(-1);
      case abs:     return apply(sub, apply(to_float32, apply(lt, zero_, x)), apply(lt, x, zero_));
      case sqrt:    return apply(div, number(0.5), y);
      case exp:     return y;
      case exp2:    return times(y, number(std::numbers::ln2));
      case expm1:   return apply(add, y, one_);
      case log:     return apply(div, one_, x);
      case log2:    return apply(div, number(std::numbers::log2e), x);
      case log1p:   return apply(div, one_, apply(add, x, one_));
      case tanh:    return apply(sub, one_, times(y, y));
      case sigmoid: return times(y, apply(sub, one_, y));
      case erf:     return times(number(kErfSlope), apply(exp, apply(neg, times(x, x))));
      case sin:     return apply(cos, x);
      case cos:     return apply(neg, apply(sin, x));
      case atan:    return apply(div, one_, apply(add, one_, times(x, x)));
      default:      return operation == to_float16 || operation == to_bfloat16 ? one_ : zero_;
    }
    // clang-format on
  }

  /// dy / da
  int by_first(Operation operation, int a, int b) {
    if (operation == mul) return b;
    if (operation == div) return apply(div, one_, b);
    if (operation != pow) return one_;
    return apply(where, apply(eq, b, zero_), zero_, times(b, apply(pow, a, apply(sub, b, one_))));
  }

  /// dy / db
  int by_second(Operation operation, int a, int b, int y) {
    if (operation == mul) return a;
    if (operation == div) return apply(neg, apply(div, y, b));
    if (operation == remainder) return apply(neg, apply(floor_div, a, b));
    if (operation == pow) return apply(where, apply(eq, a, zero_), zero_, times(y, apply(log, a)));
    return operation == sub ? number(-1) : one_;
  }

  int choose(int condition, int a, int b) {
    return tangents_[a] == tangents_[b] ? tangents_[a] : apply(where, condition, tangents_[a], tangents_[b]);
  }

  int times(int a, int b) {
    if (a == zero_ || b == zero_) return zero_;
    return a == one_ ? b : b == one_ ? a : apply(mul, a, b);
  }

  int number(double value) { return graph_.literal(value); }

  template <class... Nodes>
  int apply(Operation operation, Nodes... operands) {
    return graph_.apply(operation, {operands...});
  }

  Graph& graph_;
  int input_;
  int zero_ = number(0);
  int one_ = number(1);
  std::vector<int> tangents_;
};

}  // namespace

int differentiate(Graph& graph, int result, int input) {
  Tangents tangents(graph, input);
  int last = 0;
  for (const int node : graph.needed_for(std::array{result})) last = tangents.find(node);
  return last;
}

}  // namespace foveal::core
