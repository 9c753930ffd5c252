#include "python/options.h"

#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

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
    return std::string(name_) + " is " + given + "; it must be " + wanted;
  }

  [[noreturn]] void refuse_type(const char* wanted) const { throw nb::type_error(complaint(wanted).c_str()); }
  [[noreturn]] void refuse_value(const char* wanted) const { throw std::invalid_argument(complaint(wanted)); }

  const char* name_;
  nb::handle value_;
  Tensors* tensors_;
};

/// Its three fields arrive as separate keywords, in any order.
ColumnMask& columns(AllOptions& options) {
  return options.mask.columns ? *options.mask.columns : options.mask.columns.emplace();
}

struct Reader {
  std::string_view name;
  void (*read)(AllOptions&, const Argument&);
};

// clang-format off
constexpr auto kReaders = std::to_array<Reader>({
    {"scale",           [](auto& to, auto& from) { to.scale = from.real(); }},
    {"causal",          [](auto& to, auto& from) { to.mask.causal = from.flag(); }},
    {"window",          [](auto& to, auto& from) { to.mask.window = from.window(); }},
    {"align",           [](auto& to, auto& from) { to.mask.align = from.alignment(); }},
    {"cu_seqlens_q",    [](auto& to, auto& from) { to.sequences.cu_seqlens_q = from.tensor(); }},
    {"cu_seqlens_k",    [](auto& to, auto& from) { to.sequences.cu_seqlens_k = from.tensor(); }},
    {"max_seqlen_q",    [](auto& to, auto& from) { to.sequences.max_seqlen_q = from.integer(); }},
    {"max_seqlen_k",    [](auto& to, auto& from) { to.sequences.max_seqlen_k = from.integer(); }},
    {"page_table",      [](auto& to, auto& from) { to.sequences.page_table = from.tensor(); }},
    {"starts_k",        [](auto& to, auto& from) { to.sequences.starts_k = from.tensor(); }},
    {"seqlens_q",       [](auto& to, auto& from) { to.sequences.seqlens_q = from.tensor(); }},
    {"seqlens_k",       [](auto& to, auto& from) { to.sequences.seqlens_k = from.tensor(); }},
    {"deterministic",   [](auto& to, auto& from) { to.deterministic = from.flag(); }},
    {"backend",         [](auto& to, auto& from) { to.backend = from.backend(); }},
    {"column_mask",     [](auto& to, auto& from) { columns(to).hidden = from.tensor(); }},
    {"column_causal",   [](auto& to, auto& from) { columns(to).causal = from.flag(); }},
    {"column_align",    [](auto& to, auto& from) { columns(to).align = from.corner(); }},
    {"mask",            [](auto& to, auto& from) { to.mask.dense = from.tensor(); }},
    {"softcap",         [](auto& to, auto& from) { to.score.softcap = from.real(); }},
    {"alibi_slopes",    [](auto& to, auto& from) { to.score.alibi_slopes = from.tensor(); }},
    {"alibi_distance",  [](auto& to, auto& from) { to.score.alibi_distance = from.distance(); }},
    {"bias",            [](auto& to, auto& from) { to.score.bias[0] = from.tensor(); }},
    {"second_bias",     [](auto& to, auto& from) { to.score.bias[1] = from.tensor_named("bias[1]"); }},
    {"sinks",           [](auto& to, auto& from) { to.score.sinks = from.tensor(); }},
    {"k_scale",         [](auto& to, auto& from) { to.cache_scales.k = from.tensor(); }},
    {"v_scale",         [](auto& to, auto& from) { to.cache_scales.v = from.tensor(); }},
    {"batch_invariant", [](auto& to, auto& from) { to.batch_invariant = from.flag(); }},
    {"allow_tf32",      [](auto& to, auto& from) { to.allow_tf32 = from.flag(); }},
    {"dropout_p",       [](auto& to, auto& from) { to.dropout.probability = from.real(); }},
    {"rng_state",       [](auto& to, auto& from) { to.dropout.rng_state = from.tensor(); }},
    {"origin",          [](auto& to, auto& from) { to.private_options.origin = from.origin(); }},
    {"two_batch_axes",  [](auto& to, auto& from) { to.private_options.two_batch_axes = from.flag(); }},
});
// clang-format on

}  // namespace

AllOptions read_options(const nb::dict& keywords, Tensors& tensors) {
  AllOptions options;
  for (const auto [key, value] : keywords) {
    const auto name = nb::cast<std::string_view>(key);
    const auto* reader = std::ranges::find(kReaders, name, &Reader::name);
    if (reader == kReaders.end()) throw nb::type_error(("unknown option " + std::string(name)).c_str());
    // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the names are literals.
    if (!value.is_none()) reader->read(options, Argument(reader->name.data(), value, tensors));
  }
  return options;
}

}  // namespace foveal::python
