// A user's function as a graph of typed operations.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string_view>
#include <vector>

#include "rules/operations.h"

namespace foveal::core {

using rules::Operation;

/// In the order in which they promote each other. A `real` is fp32, and an `integer` has 64 bits.
enum class ValueType : std::uint8_t { boolean, integer, real };

/// Bits for the inputs that a value varies with.
inline constexpr unsigned kReadsScore = 1;
inline constexpr unsigned kReadsBatch = 2;
inline constexpr unsigned kReadsHead = 4;
inline constexpr unsigned kReadsQuery = 8;
inline constexpr unsigned kReadsKey = 16;

struct Node {
  Operation operation = Operation::literal;
  ValueType type = ValueType::real;
  /// Earlier nodes. But for a lookup's and the first of `where`, all are real or none is.
  std::vector<int> operands{};
  /// Which of the function's integers, floats or tensors it reads.
  int argument = 0;
  double literal = 0;
  unsigned reads = 0;

  [[nodiscard]] bool is_real() const { return type == ValueType::real; }
  [[nodiscard]] bool reads_any(unsigned inputs) const { return (reads & inputs) != 0; }
  [[nodiscard]] bool reads_both_sides() const { return reads_any(kReadsQuery) && reads_any(kReadsKey); }

  friend auto operator<=>(const Node&, const Node&) = default;
};

/// Nodes go by their numbers. No two are equal.
class Graph {
 public:
  const Node& operator[](int node) const { return nodes_[node]; }
  [[nodiscard]] int size() const { return static_cast<int>(nodes_.size()); }

  int input(Operation operation, int argument = 0);
  int literal(double value, ValueType type = ValueType::real);
  int lookup(int tensor, ValueType type, std::vector<int> indices);

  /// Promotes the operands as PyTorch does. Throws std::invalid_argument if their types do not suit.
  int apply(Operation operation, std::vector<int> operands);

  /// The nodes that the roots are made from, with the roots themselves, in order.
  [[nodiscard]] std::vector<int> needed_for(std::span<const int> roots) const;

 private:
  int add(Node node);
  int convert(int node, ValueType type);
  int apply_to_booleans(Operation operation, std::vector<int> operands);

  std::vector<Node> nodes_;
  std::map<Node, int> numbers_;
};

/// As in a program's text.
std::string_view name_of(Operation operation);

}  // namespace foveal::core
