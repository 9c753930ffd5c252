#include "cuda/kernel_config.h"

#include <initializer_list>

namespace foveal::cuda {
namespace {

void append(std::string& text, std::initializer_list<std::string_view> pieces) {
  std::size_t end = text.size();
  std::size_t added = 0;
  for (const std::string_view piece : pieces) added += piece.size();
  // Every warm call writes its configuration, so grow the string once and not for each piece.
  text.resize(end + added);
  for (const std::string_view piece : pieces) end += piece.copy(text.data() + end, piece.size());
}

}  // namespace

KernelConfig& KernelConfig::member(std::string_view kind, std::string_view name, std::string_view value) {
  append(members_, {"  ", kind, " ", name, " = ", value, ";\n"});
  return *this;
}

KernelConfig& KernelConfig::number(std::string_view name, int value) {
  return member("static constexpr int", name, std::to_string(value));
}

KernelConfig& KernelConfig::flag(std::string_view name, bool value) {
  return member("static constexpr bool", name, value ? "true" : "false");
}

KernelConfig& KernelConfig::constant(std::string_view name, std::string_view value) {
  return member("static constexpr auto", name, value);
}

KernelConfig& KernelConfig::nested(std::string_view name, const KernelConfig& members) {
  append(members_, {"  struct ", name, " {\n", members.members_, "  };\n"});
  return *this;
}

KernelConfig& KernelConfig::type(std::string_view name, std::string_view value) {
  return member("using", name, value);
}

KernelConfig& KernelConfig::type(std::string_view name, DType value) {
  if (value == DType::float32) return type(name, "float");
  if (value == DType::float8_e4m3) return type(name, "e4m3");
  return type(name, value == DType::float16 ? "f16" : "bf16");
}

KernelSource KernelConfig::instantiate(const KernelTemplate& kernel, int threads, int resident_blocks) const {
  KernelSource source{.entry = std::string(kernel.entry)};
  append(source.text, {"#include \"", kernel.header, "\"\n",                                          //
                       "using namespace foveal;\n",                                                   //
                       "struct Config {\n", members_, "};\n",                                         //
                       "using Kernel = ", kernel.name, "<Config>;\n",                                 //
                       "extern \"C\" __global__ __launch_bounds__(", std::to_string(threads), ", ",   //
                       std::to_string(resident_blocks), ")\n",                                        //
                       "void ", kernel.entry, "(const __grid_constant__ Kernel::Params params) {\n",  //
                       "  Kernel::run(params);\n}\n"});
  return source;
}

}  // namespace foveal::cuda
