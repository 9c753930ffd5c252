#include "cuda/plan/kernel_config.h"

#include <fmt/compile.h>

namespace foveal::cuda {

std::string_view device_type(DType dtype) {
  // clang-format off
  switch (dtype) {
    case DType::float16:     return "f16";
    case DType::bfloat16:    return "bf16";
    case DType::float32:     return "float";
    case DType::float8_e4m3: return "e4m3";
    case DType::float8_e5m2: return "e5m2";
    case DType::int32:       return "int";
    case DType::int64:       return "i64";
    case DType::uint8:       return "unsigned char";
    default:                 return "bool";
  }
  // clang-format on
}

KernelConfig& KernelConfig::number(std::string_view name, int value) {
  fmt::format_to(fmt::appender(members_), FMT_COMPILE("  static constexpr int {} = {};\n"), name, value);
  return *this;
}

KernelConfig& KernelConfig::flag(std::string_view name, bool value) {
  fmt::format_to(fmt::appender(members_), FMT_COMPILE("  static constexpr bool {} = {};\n"), name, value);
  return *this;
}

KernelConfig& KernelConfig::constant(std::string_view name, std::string_view value) {
  fmt::format_to(fmt::appender(members_), FMT_COMPILE("  static constexpr auto {} = {};\n"), name, value);
  return *this;
}

KernelConfig& KernelConfig::features(std::string_view name, Features value) {
  fmt::format_to(fmt::appender(members_), FMT_COMPILE("  static constexpr Features {}{{{}}};\n"), name,
                 static_cast<u32>(value));
  return *this;
}

KernelConfig& KernelConfig::nested(std::string_view name, const KernelConfig& members) {
  fmt::format_to(fmt::appender(members_), FMT_COMPILE("  struct {} {{\n{}  }};\n"), name, members.text());
  return *this;
}

KernelConfig& KernelConfig::type(std::string_view name, std::string_view value) {
  fmt::format_to(fmt::appender(members_), FMT_COMPILE("  using {} = {};\n"), name, value);
  return *this;
}

KernelConfig& KernelConfig::members(std::string_view text) {
  members_.append(text);
  return *this;
}

KernelSource KernelConfig::instantiate(const KernelTemplate& kernel, int threads, int resident_blocks) const {
  KernelConfig source;
  fmt::format_to(fmt::appender(source.members_),
                 FMT_COMPILE("#include \"{}\"\n"
                             "using namespace foveal;\n"
                             "struct Config {{\n{}}};\n"
                             "using Kernel = {}<Config>;\n"
                             "extern \"C\" __global__ __launch_bounds__({}, {})\n"
                             "void {}(const __grid_constant__ Kernel::Params params) {{\n"
                             "  Kernel::run(params);\n}}\n"),
                 kernel.header, text(), kernel.name, threads, resident_blocks, kernel.entry);
  return {.entry = std::string(kernel.entry), .text = std::string(source.text())};
}

}  // namespace foveal::cuda
