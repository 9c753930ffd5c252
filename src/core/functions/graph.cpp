#include "core/functions/graph.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/text.h"

namespace foveal::core {
namespace {

using enum Operation;

// clang-format off
constexpr auto kNames = std::to_array<std::string_view>({
  "score", "b", "h", "i", "j", "int", "float", "literal",
  "lookup",
  "neg", "abs", "not", "floor", "ceil", "round", "trunc", "sqrt", "exp", "exp2", "expm1", "log", "log2", "log1p",
  "tanh", "sigmoid", "erf", "sin", "cos", "atan", "detach", "to_bool", "to_int32", "to_int64", "to_float16",
  "to_bfloat16", "to_float32",
  "add", "sub", "mul", "div", "floor_div", "remainder", "pow", "min", "max", "and", "or", "xor", "shift_left",
  "shift_right", "eq", "ne", "lt", "le",
  "where",
});
// clang-format on
static_assert(kNames.size() == static_cast<std::size_t>(where) + 1);

bool needs_reals(Operation operation) {
  return (operation >= floor && operation <= atan) || (operation >= to_float16 && operation <= to_float32) ||
         operation == div;
}

bool needs_integers(Operation operation) {
  return operation == bit_not || (operation >= bit_and && operation <= shift_right);
}

std::size_t operand_count(Operation operation) { return operation == where ? 3 : operation >= add ? 2 : 1; }

}  // namespace

std::string_view name_of(Operation operation) { return kNames.at(static_cast<std::size_t>(operation)); }

int Graph::add(Node node) {
  for (const int operand : node.operands) node.reads |= nodes_[operand].reads;
  const auto [place, is_new] = numbers_.emplace(node, size());
  if (is_new) nodes_.push_back(std::move(node));
  return place->second;
}

int Graph::input(Operation operation, int argument) {
  return add({.operation = operation,
              .type = operation == score || operation == real ? ValueType::real : ValueType::integer,
              .argument = argument,
              .reads = operation <= key ? 1U << static_cast<int>(operation) : 0});
}

int Graph::literal(double value, ValueType type) { return add({.type = type, .literal = value}); }

int Graph::lookup(int tensor, ValueType type, std::vector<int> indices) {
  if (std::ranges::any_of(indices, [&](int index) { return nodes_[index].type != ValueType::integer; }))
    refuse("an index is not an integer");
  return add({Operation::lookup, type, std::move(indices), tensor});
}

int Graph::convert(int node, ValueType type) {
  const ValueType from = nodes_[node].type;
  if (from == type) return node;
  if (type == ValueType::boolean) return add({ne, type, {node, literal(0, from)}});
  return add({type == ValueType::real ? to_float32 : to_int64, type, {node}});
}

int Graph::apply(Operation operation, std::vector<int> operands) {
  if (operands.size() != operand_count(operation))
    refuse("{} has {} operands, but takes {}", name_of(operation), operands.size(), operand_count(operation));
  if (operation == to_bool) return convert(operands[0], ValueType::boolean);
  if (operation == to_int64) return convert(operands[0], ValueType::integer);
  if (operation == to_float32) return convert(operands[0], ValueType::real);
  if (operation == to_int32)
    return add({to_int32, ValueType::integer, {convert(operands[0], ValueType::integer)}});
  if (operation == where && nodes_[operands[0]].type != ValueType::boolean)
    refuse("the condition of where is not a bool");

  ValueType type = needs_reals(operation) ? ValueType::real : ValueType::boolean;
  for (const int operand : operands) type = std::max(type, nodes_[operand].type);
  if (type == ValueType::real && needs_integers(operation)) refuse("{} takes no float", name_of(operation));
  if (type != ValueType::real && operation == detach) return operands[0];
  for (int& operand : std::span(operands).subspan(operation == where ? 1 : 0))
    operand = convert(operand, type);
  if (rules::is_comparison(operation)) return add({operation, ValueType::boolean, std::move(operands)});
  if (type == ValueType::boolean) return apply_to_booleans(operation, std::move(operands));
  if (type == ValueType::real && operation == floor_div)
    return apply(round, {apply(div, {apply(sub, {operands[0], apply(remainder, operands)}), operands[1]})});
  return add({operation, type, std::move(operands)});
}

int Graph::apply_to_booleans(Operation operation, std::vector<int> operands) {
  constexpr ValueType kType = ValueType::boolean;
  if (operation == bit_not) return add({eq, kType, {operands[0], literal(0, kType)}});
  if (operation == Operation::add || operation == max) operation = bit_or;
  if (operation == mul || operation == min) operation = bit_and;
  if (operation != where && (operation < bit_and || operation > bit_xor))
    refuse("{} needs a number, but has only bools", name_of(operation));
  return add({operation, kType, std::move(operands)});
}

std::vector<int> Graph::needed_for(std::span<const int> roots) const {
  std::vector<bool> is_needed(nodes_.size());
  for (const int root : roots) is_needed[root] = true;
  std::vector<int> needed;
  for (int node = size() - 1; node >= 0; --node) {
    if (!is_needed[node]) continue;
    needed.push_back(node);
    for (const int operand : nodes_[node].operands) is_needed[operand] = true;
  }
  std::ranges::reverse(needed);
  return needed;
}

}  // namespace foveal::core
