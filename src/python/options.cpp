#include "python/options.h"

#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "core/options.h"
#include "core/text.h"

namespace foveal::python {
namespace {

/// One keyword argument. Numbers are never taken from tensors: that would synchronise, and lose gradients.
class Argument {
 public:
  Argument(const char* name, nb::handle value, Tensors& tensors)
      : name_(name), value_(value), tensors_(&tensors) {}

  [[nodiscard]] TensorView tensor() const { return tensors_->input(value_, name_); }

  [[nodiscard]] TensorView tensor_named(const char* name) const { return tensors_->input(value_, name); }

  [[nodiscard]] bool flag() const {
    if (!PyBool_Check(value_.ptr())) refuse_type("True or False");
    return value_.is(Py_True);
  }

  [[nodiscard]] float real() const {
    double number = 0;
    if (!is_scalar(value_) || !nb::try_cast(value_, number)) refuse_type("a float");
    return static_cast<float>(number);
  }

  [[nodiscard]] std::int64_t integer() const { return integer_in(value_, "an int"); }

  [[nodiscard]] Window window() const {
    constexpr const char* kWanted = "a pair (left, right), each an int or None";
    require_items(2, kWanted);
    const auto side = [&](nb::handle limit) {
      return limit.is_none() ? std::nullopt : std::optional(integer_in(limit, kWanted));
    };
    return {.left = side(value_[0]), .right = side(value_[1])};
  }

  [[nodiscard]] Alignment alignment() const {
    constexpr const char* kWanted = R"("bottom_right", "top_left", an int or an index tensor)";
    if (!nb::isinstance<nb::str>(value_)) {
      return is_tensor(value_) ? Alignment(tensor()) : Alignment(integer_in(value_, kWanted));
    }
    return corner(kWanted);
  }

  [[nodiscard]] Corner corner(const char* wanted = R"("bottom_right" or "top_left")") const {
    const std::string_view name = text(wanted);
    if (name == "bottom_right") return Corner::bottom_right;
    if (name == "top_left") return Corner::top_left;
    refuse_value(wanted);
  }

  [[nodiscard]] AlibiDistance distance() const {
    constexpr const char* kWanted = R"("linear" or "sqrt")";
    const std::string_view name = text(kWanted);
    if (name == "linear") return AlibiDistance::linear;
    if (name == "sqrt") return AlibiDistance::sqrt;
    refuse_value(kWanted);
  }

  [[nodiscard]] Backend backend() const {
    constexpr const char* kWanted = R"("cpu", "sm80" or "sm90")";
    const std::string_view backend = text(kWanted);
    if (backend == "cpu") return Backend::cpu;
    if (backend == "sm80") return Backend::sm80;
    if (backend == "sm90") return Backend::sm90;
    refuse_value(kWanted);
  }

  [[nodiscard]] std::string program() const { return std::string(text("a traced function")); }

  template <class Number>
  [[nodiscard]] std::vector<Number> numbers() const {
    std::vector<Number> numbers;
    for (const nb::handle item : value_) {
      // Through a double, so that a float that is too large becomes infinite.
      std::conditional_t<std::is_same_v<Number, float>, double, Number> number{};
      if (!nb::try_cast(item, number)) refuse_value("numbers of at most 64 bits");
      numbers.push_back(static_cast<Number>(number));
    }
    return numbers;
  }

  /// The sides of a block, and then perhaps the two lengths.
  [[nodiscard]] BlockGrid block_grid() const {
    const std::vector<std::int64_t> sizes = numbers<std::int64_t>();
    if (sizes.size() == 4) return {sizes[0], sizes[1], sizes[2], sizes[3]};
    require_items(2, "two or four ints");
    return {sizes[0], sizes[1]};
  }

  [[nodiscard]] rules::Origin origin() const {
    constexpr const char* kWanted = "(batch, head, query, key), four ints of 32 bits";
    require_items(4, kWanted);
    const auto coordinate = [&](int axis) {
      const std::int64_t position = integer_in(value_[axis], kWanted);
      if (!std::in_range<int>(position)) refuse_value(kWanted);
      return static_cast<int>(position);
    };
    return {.batch = coordinate(0), .head = coordinate(1), .query = coordinate(2), .key = coordinate(3)};
  }

  [[nodiscard]] core::MixedKeys<TensorView> mixed_keys() const {
    require_items(3, "(narrow, scales, tail), three tensors");
    return {tensors_->input(value_[0], "mixed_keys[0]"), tensors_->input(value_[1], "mixed_keys[1]"),
            tensors_->input(value_[2], "mixed_keys[2]")};
  }

 private:
  static bool is_tensor(nb::handle value) {
    return !PyLong_Check(value.ptr()) && !PyFloat_Check(value.ptr()) && nb::hasattr(value, "__dlpack__");
  }

  static bool is_scalar(nb::handle value) { return !PyBool_Check(value.ptr()) && !is_tensor(value); }

  /// Saturates: no length comes near 64 bits, so larger numbers all mean the same.
  std::int64_t integer_in(nb::handle item, const char* wanted) const {
    if (!is_scalar(item) || PyIndex_Check(item.ptr()) == 0) refuse_type(wanted);
    const std::int64_t number = PyNumber_AsSsize_t(item.ptr(), nullptr);
    if (number == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
    return number;
  }

  std::string_view text(const char* wanted) const {
    std::string_view characters;
    if (!nb::try_cast(value_, characters)) refuse_type(wanted);
    return characters;
  }

  void require_items(std::size_t count, const char* wanted) const {
    if (!nb::isinstance<nb::tuple>(value_) && !nb::isinstance<nb::list>(value_)) refuse_type(wanted);
    if (nb::len(value_) != count) refuse_value(wanted);
  }

  std::string complaint(const char* wanted) const {
    const std::string given = is_tensor(value_) ? "a tensor" : nb::repr(value_).c_str();
    return fmt::format("{} is {}; it must be {}", name_, given, wanted);
  }

  [[noreturn]] void refuse_type(const char* wanted) const { throw nb::type_error(complaint(wanted).c_str()); }
  [[noreturn]] void refuse_value(const char* wanted) const { throw std::invalid_argument(complaint(wanted)); }

  const char* name_;
  nb::handle value_;
  Tensors* tensors_;
};

/// For an option whose fields arrive as separate keywords, in any order.
template <class Fields>
Fields& present(std::optional<Fields>& option) {
  return option ? *option : option.emplace();
}

/// Reads an argument into the member of `Options` that its row of the table names.
struct Reader {
  const Argument& from;

  void operator()(bool* to) const { *to = from.flag(); }
  void operator()(float* to) const { *to = from.real(); }
  void operator()(std::optional<float>* to) const { *to = from.real(); }
  void operator()(std::optional<std::int64_t>* to) const { *to = from.integer(); }
  void operator()(std::optional<TensorView>* to) const { *to = from.tensor(); }
  void operator()(std::optional<ColumnMask>* to) const { present(*to).hidden = from.tensor(); }
  void operator()(std::optional<BlockMask>* to) const { present(present(*to).list).indices = from.tensor(); }
  void operator()(std::optional<Function>* to) const { present(*to).program = from.program(); }
  void operator()(Window* to) const { *to = from.window(); }
  void operator()(Alignment* to) const { *to = from.alignment(); }
  void operator()(AlibiDistance* to) const { *to = from.distance(); }
  void operator()(Backend* to) const { *to = from.backend(); }
};

/// `part` is what follows "score_" or "mask_" in a keyword.
bool read_captured(std::optional<Function>& to, std::string_view part, const Argument& from) {
  constexpr std::string_view kTensor = "tensor_";
  if (part == "integers") {
    present(to).integers = from.numbers<std::int64_t>();
  } else if (part == "floats") {
    present(to).floats = from.numbers<float>();
  } else if (part.starts_with(kTensor)) {
    const std::size_t number = std::stoul(std::string(part.substr(kTensor.size())));
    std::vector<TensorView>& tensors = present(to).tensors;
    tensors.resize(std::clamp(number + 1, tensors.size(), kMaxCapturedTensors));
    tensors.at(number) = from.tensor_named("a captured tensor");
  } else {
    return false;
  }
  return true;
}

/// The same after "block_".
bool read_block_mask(std::optional<BlockMask>& to, std::string_view part, const Argument& from) {
  if (part == "grid") {
    present(to).grid = from.block_grid();
  } else if (part == "classes") {
    present(to).classes = from.tensor();
  } else if (part == "counts") {
    present(present(to).list).counts = from.tensor();
  } else if (part == "whole_indices") {
    present(present(to).whole_list).indices = from.tensor();
  } else if (part == "whole_counts") {
    present(present(to).whole_list).counts = from.tensor();
  } else {
    return false;
  }
  return true;
}

/// The keywords that are no option of the public API by themselves. Returns whether `name` is one.
bool read_private_option(AllOptions& to, std::string_view name, const Argument& from) {
  const std::string_view part = name.substr(name.find('_') + 1);
  if (name.starts_with("score_")) return read_captured(to.score.function, part, from);
  if (name.starts_with("mask_")) return read_captured(to.mask.function, part, from);
  if (name.starts_with("block_")) return read_block_mask(to.mask.blocks, part, from);
  if (name == "column_causal") {
    present(to.mask.columns).causal = from.flag();
  } else if (name == "column_align") {
    present(to.mask.columns).align = from.corner();
  } else if (name == "column_ranks") {
    present(to.mask.columns).ranks = from.tensor_named("column_mask.ranks");
  } else if (name == "second_bias") {
    to.score.bias[1] = from.tensor_named("bias[1]");
  } else if (name == "origin") {
    to.private_options.origin = from.origin();
  } else if (name == "return_max") {
    // The core goes by the shape of `stats`.
    std::ignore = from.flag();
  } else if (name == "mixed_keys") {
    to.private_options.mixed_keys = from.mixed_keys();
  } else if (name == "may_sum_grad_v") {
    to.private_options.may_sum_grad_v = from.flag();
  } else if (name == "two_batch_axes") {
    to.private_options.two_batch_axes = from.flag();
  } else {
    return false;
  }
  return true;
}

}  // namespace

AllOptions read_options(const nb::dict& keywords, Tensors& tensors) {
  AllOptions options;
  const std::span<const core::Option> table = core::option_table();
  for (const auto [key, value] : keywords) {
    if (value.is_none()) continue;
    const auto name = nb::cast<std::string_view>(key);
    // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): Python ends its strings with a null.
    const Argument argument(name.data(), value, tensors);
    if (const auto row = std::ranges::find(table, name, &core::Option::name); row != table.end()) {
      std::visit(Reader{argument}, row->find(options));
    } else if (!read_private_option(options, name, argument)) {
      throw nb::type_error(fmt::format("unknown option {}", name).c_str());
    }
  }
  return options;
}

}  // namespace foveal::python
