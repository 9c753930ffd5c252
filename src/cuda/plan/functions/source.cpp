#include "cuda/plan/functions/source.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>
#include <set>
#include <string>
#include <vector>

#include "core/functions/node_range.h"
#include "core/memo.h"
#include "cuda/plan/functions/layout.h"
#include "cuda/plan/kernel_config.h"

namespace foveal::cuda {
namespace {

using core::kReadsKey, core::kReadsQuery, core::kReadsScore, core::Node, core::ValueType;
using rules::Operation;

constexpr unsigned kReadsPair = kReadsScore | kReadsQuery | kReadsKey;

std::string spelt(Operation operation) {
  const bool is_keyword =
      operation == Operation::bit_not || (operation >= Operation::bit_and && operation <= Operation::bit_xor);
  return fmt::format("Operation::{}{}", is_keyword ? "bit_" : "", core::name_of(operation));
}

std::string spelt_range_of_type(const Node& node) {
  return node.type == ValueType::boolean ? "rules::Range{0, 1}" : "rules::Range{}";
}

/// Such as "v1, v2".
std::string listed(std::string_view pattern, const std::vector<int>& nodes) {
  const auto spell = [&](int node) { return fmt::format(fmt::runtime(pattern), node); };
  return fmt::to_string(fmt::join(nodes | std::views::transform(spell), ", "));
}

class Printer {
 public:
  explicit Printer(const FunctionLayout& layout) : layout_(layout) {}

  [[nodiscard]] std::string score_function() const {
    std::string traits;
    std::string lookups;
    for (const auto& [lookup, derivative] : program_.lookup_derivatives) {
      traits += fmt::format("{{{}, {}, {}}}, ", graph_[lookup].argument,
                            graph_[lookup].reads_any(kReadsQuery), graph_[derivative].reads_any(kReadsScore));
      lookups += fmt::format("{{f{}.element, v{}}}, ", lookup, derivative);
    }
    return as_struct(
        "ScoreFunction",
        fmt::format(
            "    static constexpr bool kAdditive = {};\n"
            "    static constexpr bool kDerivativeReadsScore = {};\n"
            "    static constexpr int kLookups = {};\n"
            "    static constexpr LookupTraits lookup(int n) {{ constexpr LookupTraits all[] = {{{}{{}}}}; "
            "return all[n]; }}\n"
            "    FOVEAL_DEVICE ModifiedScore<kLookups> evaluate(const Pair& at, float score) const {{\n"
            "{}      return {{v{}, v{}, {{{}}}}};\n    }}\n",
            program_.is_additive(), graph_[program_.derivative].reads_any(kReadsScore),
            program_.lookup_derivatives.size(), traits, statements_within(kReadsPair), program_.result,
            program_.derivative, lookups));
  }

  [[nodiscard]] std::string mask_function(bool classifies) const {
    return as_struct(
        "MaskFunction",
        fmt::format(
            "    FOVEAL_DEVICE bool evaluate(const Pair& at) const {{\n{}      return v{};\n    }}\n{}",
            statements_within(kReadsPair), program_.result, classifies ? bounding_methods() : ""));
  }

 private:
  [[nodiscard]] std::string as_struct(std::string_view name, const std::string& methods) const {
    // Unrolled over a tile, more would take too long to compile, and outgrow the instruction cache.
    constexpr int kMostUnrolledCost = 80;
    int cost = 0;
    for (const int node : program_.steps) cost += graph_[node].reads_any(kReadsPair) ? cost_of(node) : 0;
    return fmt::format(
        "  struct {} {{\n"
        "    static constexpr bool kGiven = true;\n"
        "    static constexpr bool kLong = {};\n"
        "    const Captures& captures;\n    int batch;\n    int head;\n{}{}  }};\n",
        name, cost > kMostUnrolledCost, statements_within(0), methods);
  }

  /// In instructions, roughly.
  [[nodiscard]] int cost_of(int number) const {
    using enum Operation;
    const Node& node = graph_[number];
    const Operation operation = node.operation;
    if (operation == lookup) return 4 * static_cast<int>(node.operands.size());
    if (layout_.has_divisor(number)) return 4;
    if (operation == pow || operation == sin || operation == cos ||
        (operation == remainder && node.is_real()))
      return 100;
    if (operation == floor_div || operation == remainder)
      return layout_.is_narrow(node.operands[0]) ? 30 : 100;
    if (operation >= expm1 && operation <= atan) return 20;
    return operation == div || (operation >= sqrt && operation <= exp2) ? 5 : 1;
  }

  /// For the nodes that read some of those inputs of a pair, and none of its others. 0 gives those that read
  /// none.
  [[nodiscard]] std::string statements_within(unsigned inputs) const {
    std::string text;
    for (const int node : program_.backward_steps) {
      const unsigned reads = graph_[node].reads & kReadsPair;
      if ((reads & ~inputs) != 0 || (reads == 0) != (inputs == 0)) continue;
      const std::string_view indent = inputs == 0 ? "    " : "      ";
      if (graph_[node].operation == Operation::lookup)
        text += fmt::format("{}const Found<{}> f{} = {};\n", indent, found_types(node), node,
                            lookup(node, "v{}"));
      text += fmt::format("{}[[maybe_unused]] const {} v{} = {};\n", indent, type_of(node), node,
                          expression(node));
    }
    return text;
  }

  [[nodiscard]] std::string_view type_of(int node) const {
    if (graph_[node].type == ValueType::integer) return layout_.is_narrow(node) ? "int" : "i64";
    return graph_[node].is_real() ? "float" : "bool";
  }

  [[nodiscard]] std::string found_types(int node) const {
    return fmt::format("{}, {}", type_of(node), layout_.is_huge(graph_[node].argument) ? "i64" : "int");
  }

  [[nodiscard]] std::string lookup(int number, std::string_view index_pattern) const {
    const Node& node = graph_[number];
    return fmt::format("look_up<{}, {}>(captures, {}{}{})",
                       device_type(layout_.function().tensors[node.argument].dtype), found_types(number),
                       layout_.offset(number), node.operands.empty() ? "" : ", ",
                       listed(index_pattern, node.operands));
  }

  [[nodiscard]] std::string expression(int number) const {
    using enum Operation;
    const Node& node = graph_[number];
    const std::vector<int>& operands = node.operands;
    // clang-format off
    switch (node.operation) {
      case score:             return "score";
      case batch:             return "batch";
      case head:              return "head";
      case query:             return "at.query";
      case key:               return "at.key";
      case integer: case real: return fmt::format("captures.at<{}>({})", type_of(number), layout_.offset(number));
      case literal:           return node.is_real() ? fmt::format("{:a}F", static_cast<float>(node.literal)) : fmt::to_string(static_cast<i64>(node.literal));
      case lookup:            return fmt::format("f{}.value", number);
      case where:             return fmt::format("v{} ? v{} : v{}", operands[0], operands[1], operands[2]);
      default:                return graph_[operands[0]].is_real() ? of_reals(number) : of_integers(number);
    }
    // clang-format on
  }

  [[nodiscard]] std::string of_reals(int number) const {
    const Node& node = graph_[number];
    if (node.operation == Operation::to_int64) return fmt::format("truncated(v{})", node.operands[0]);
    const std::string_view function = rules::is_comparison(node.operation) ? "rules::compare"
                                      : node.reads_any(kReadsScore)        ? "on_scores<Element>"
                                                                           : "on_reals";
    return fmt::format("{}({}, {})", function, spelt(node.operation), listed("v{}", node.operands));
  }

  [[nodiscard]] std::string of_integers(int number) const {
    using enum Operation;
    const Node& node = graph_[number];
    const int first = node.operands.front();
    const int last = node.operands.back();
    if (node.operation == to_float32) return fmt::format("static_cast<float>(v{})", first);
    if (layout_.has_divisor(number))
      return fmt::format("{}(v{}, captures.at<Divisor>({}))", core::name_of(node.operation), first,
                         layout_.offset(number));
    const std::pair sides(graph_[first].operation, graph_[last].operation);
    if (node.operation == sub && sides == std::pair(key, query)) return "at.distance";
    if (node.operation == sub && sides == std::pair(query, key)) return "-at.distance";
    const bool narrow = layout_.is_narrow(number) && layout_.is_narrow(first) && layout_.is_narrow(last);
    return fmt::format("rules::Integers<{}>::apply({}, {})", narrow ? "int" : "i64", spelt(node.operation),
                       listed("v{}", node.operands));
  }

  [[nodiscard]] std::string bounding_methods() const {
    // The nodes whose ranges the result's follows from.
    std::set<int> needed{program_.result};
    for (const int number : program_.steps | std::views::reverse) {
      const Node& node = graph_[number];
      if (needed.contains(number) && node.reads_both_sides() &&
          (node.operation == Operation::lookup || core::follows_operands(graph_, node)))
        needed.insert(node.operands.begin(), node.operands.end());
    }
    std::vector<int> of_query;
    std::vector<int> of_key;
    std::string ranges;
    for (const int number : needed) {
      const Node& node = graph_[number];
      std::string range = fmt::format("rules::Range::only(v{})", number);
      if (node.reads_both_sides()) {
        range = range_of_pairs(number);
      } else if (node.reads_any(kReadsPair)) {
        std::vector<int>& side = node.reads_any(kReadsKey) ? of_key : of_query;
        // They pass through shared memory, which has room for only so many.
        constexpr std::size_t kMostOfSide = 64;
        range = side.size() == kMostOfSide
                    ? spelt_range_of_type(node)
                    : fmt::format("{}.of[{}]", node.reads_any(kReadsKey) ? "keys" : "queries", side.size());
        if (side.size() < kMostOfSide) side.push_back(number);
      }
      ranges += fmt::format("      const rules::Range r{} = {};\n", number, range);
    }
    const auto side_method = [&](std::string_view name, unsigned input, const std::vector<int>& nodes) {
      return fmt::format(
          "    FOVEAL_DEVICE SideRanges<{}> {}(const Pair& at) const {{\n{}      return {{{{{}}}}};\n    "
          "}}\n",
          nodes.size(), name, statements_within(input), listed("rules::Range::only(v{})", nodes));
    };
    return fmt::format("    using KeyRanges = SideRanges<{}>;\n", of_key.size()) +
           side_method("of_query", kReadsQuery, of_query) + side_method("of_key", kReadsKey, of_key) +
           fmt::format(
               "    FOVEAL_DEVICE rules::Range bound(const SideRanges<{}>& queries, const SideRanges<{}>& "
               "keys) const {{\n"
               "{}      return r{};\n    }}\n",
               of_query.size(), of_key.size(), ranges, program_.result);
  }

  [[nodiscard]] std::string range_of_pairs(int number) const {
    const Node& node = graph_[number];
    if (core::follows_operands(graph_, node))
      return fmt::format("rules::range_of({}, {})", spelt(node.operation), listed("r{}", node.operands));
    std::string of_type = spelt_range_of_type(node);
    if (node.operation != Operation::lookup) return of_type;
    // A table of blocks has one entry for a whole block.
    return fmt::format("rules::are_single({}) ? rules::Range::only({}.value) : {}",
                       listed("r{}", node.operands), lookup(number, "r{}.low"), of_type);
  }

  const FunctionLayout& layout_;
  const core::Program& program_ = layout_.function().program;
  const core::Graph& graph_ = program_.graph;
};

}  // namespace

std::string_view function_source(const core::Problem& problem, core::Role role) {
  const bool of_scores = role == core::Role::score;
  if ((of_scores ? problem.score_function : problem.mask_function) == nullptr)
    return of_scores ? "  using ScoreFunction = NoFunction;\n" : "  using MaskFunction = NoFunction;\n";
  static core::Memo<std::string> sources;
  const FunctionLayout layout(problem, role);
  return sources.find(layout.key(), [&] {
    return of_scores ? Printer(layout).score_function() : Printer(layout).mask_function(false);
  });
}

std::string_view classifier_source(const core::Problem& problem) {
  static core::Memo<std::string> sources;
  const FunctionLayout layout(problem, core::Role::mask);
  return sources.find(layout.key(), [&] { return Printer(layout).mask_function(true); });
}

}  // namespace foveal::cuda
