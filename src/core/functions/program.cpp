#include "core/functions/program.h"

#include <array>
#include <charconv>
#include <optional>
#include <sstream>
#include <string>

#include "core/functions/derivative.h"
#include "core/memo.h"
#include "core/text.h"

namespace foveal::core {
namespace {

/// A longer function would take minutes to compile.
constexpr std::size_t kMostLines = 2048;

ValueType type_of(DType dtype) {
  if (dtype == DType::boolean) return ValueType::boolean;
  const bool is_integer = dtype == DType::uint8 || dtype == DType::int32 || dtype == DType::int64;
  return is_integer ? ValueType::integer : ValueType::real;
}

template <class Number>
std::optional<Number> parse(std::string_view word) {
  Number number{};
  const char* const end = std::to_address(word.end());
  const auto [stop, error] = std::from_chars(std::to_address(word.begin()), end, number);
  return error == std::errc{} && stop == end ? std::optional(number) : std::nullopt;
}

/// The n of a word such as "tensor3", of which there are `count`.
std::optional<int> numbered(std::string_view word, std::string_view stem, std::size_t count) {
  const auto number = word.starts_with(stem) ? parse<unsigned>(word.substr(stem.size())) : std::nullopt;
  if (number && *number >= count) refuse("it names {}, but there are only {} of those", word, count);
  return number;
}

std::optional<Operation> operation_named(std::string_view word, Operation first, Operation last) {
  for (int number = static_cast<int>(first); number <= static_cast<int>(last); ++number) {
    if (name_of(static_cast<Operation>(number)) == word) return static_cast<Operation>(number);
  }
  return std::nullopt;
}

class Reader {
 public:
  Reader(const Function& function, Role role, Graph& graph)
      : function_(function), role_(role), graph_(graph) {}

  /// Returns the result's node.
  int read() {
    std::istringstream text(function_.program);
    std::optional<int> result;
    for (std::string line; std::getline(text, line);) {
      try {
        if (result) refuse("it follows the return");
        if (lines_.size() == kMostLines) refuse("a function may have at most {} operations", kMostLines);
        result = read_line(line);
      } catch (const std::invalid_argument& fault) {
        refuse("{} has a fault in operation {}, \"{}\": {}", name_of(role_), lines_.size(), line,
               fault.what());
      }
    }
    if (!result) refuse("{} has no return; its program must end with one", name_of(role_));
    return *result;
  }

 private:
  std::optional<int> read_line(const std::string& line) {
    std::istringstream words(line);
    std::string name;
    std::string tensor;
    words >> name;
    if (name == "lookup") words >> tensor;
    std::vector<int> operands;
    for (std::string word; words >> word;) operands.push_back(operand(word));
    if (name == "return") return returned(operands);
    if (name == "lookup") {
      lines_.push_back(lookup(tensor, operands));
    } else if (const auto operation = operation_named(name, Operation::neg, Operation::where)) {
      lines_.push_back(graph_.apply(*operation, operands));
    } else {
      refuse("there is no such operation");
    }
    return std::nullopt;
  }

  int operand(std::string_view word) {
    const Operation first_input = role_ == Role::score ? Operation::score : Operation::batch;
    if (const auto input = operation_named(word, first_input, Operation::key)) return graph_.input(*input);
    if (const auto line = numbered(word, "%", lines_.size())) return lines_[*line];
    if (const auto at = numbered(word, "int", function_.integers.size()))
      return graph_.input(Operation::integer, *at);
    if (const auto at = numbered(word, "float", function_.floats.size()))
      return graph_.input(Operation::real, *at);
    if (const auto literal = parse<int>(word)) return graph_.literal(*literal, ValueType::integer);
    refuse("{} is no operand", word);
  }

  int lookup(std::string_view word, const std::vector<int>& indices) {
    const std::optional<int> at = numbered(word, "tensor", function_.tensors.size());
    if (!at) refuse("a lookup must first name a tensor");
    const TensorView& tensor = function_.tensors[*at];
    if (indices.size() != tensor.rank) refuse("it has {} indices for {} axes", indices.size(), tensor.rank);
    return graph_.lookup(*at, type_of(tensor.dtype), indices);
  }

  int returned(const std::vector<int>& operands) {
    if (operands.size() != 1) refuse("return takes one operand");
    if (role_ == Role::score) return graph_.apply(Operation::to_float32, operands);
    if (graph_[operands[0]].type != ValueType::boolean) refuse("a mask must return a bool");
    return operands[0];
  }

  const Function& function_;
  Role role_;
  Graph& graph_;
  /// The node of each line so far.
  std::vector<int> lines_;
};

Program make_program(const Function& function, Role role) {
  Program program;
  Graph& graph = program.graph;
  program.result = Reader(function, role, graph).read();
  program.steps = graph.needed_for(std::array{program.result});
  program.backward_steps = program.steps;
  if (role == Role::mask) return program;
  program.derivative = differentiate(graph, program.result, graph.input(Operation::score));
  std::vector<int> roots{program.result, program.derivative};
  for (const int node : program.steps) {
    if (graph[node].operation != Operation::lookup || !graph[node].is_real()) continue;
    roots.push_back(differentiate(graph, program.result, node));
    program.lookup_derivatives.push_back({node, roots.back()});
  }
  program.backward_steps = graph.needed_for(roots);
  return program;
}

}  // namespace

const Program& read_program(const Function& function, Role role) {
  static Memo<Program> programs;
  std::string key = fmt::format("{} {} {}", name_of(role), function.integers.size(), function.floats.size());
  for (const TensorView& tensor : function.tensors)
    key += {' ', static_cast<char>('a' + static_cast<int>(type_of(tensor.dtype))),
            static_cast<char>('0' + tensor.rank)};
  return programs.find(key + '\n' + function.program, [&] { return make_program(function, role); });
}

}  // namespace foveal::core
