// The range of one node's integers, from those of its operands.
#pragma once

#include <span>

#include "core/functions/graph.h"
#include "rules/ranges.h"

namespace foveal::core {

/// Whether rules::range_of applies to a node that is not real. Otherwise only its type bounds it.
inline bool follows_operands(const Graph& graph, const Node& node) {
  return node.operation > Operation::lookup && !graph[node.operands.back()].is_real();
}

inline rules::Range range_of_type(const Node& node) {
  return node.type == ValueType::boolean ? rules::Range{0, 1} : rules::Range{};
}

/// `ranges` has an entry for each node.
inline rules::Range range_of(const Graph& graph, int number, std::span<const rules::Range> ranges) {
  const Node& node = graph[number];
  if (!follows_operands(graph, node)) return range_of_type(node);
  const auto of_operand = [&](std::size_t at) {
    return at < node.operands.size() ? ranges[node.operands[at]] : rules::Range{0, 0};
  };
  return rules::range_of(node.operation, of_operand(0), of_operand(1), of_operand(2));
}

}  // namespace foveal::core
