// Products of small integers, which are exact whatever the order of summation.
#include <array>
#include <ostream>
#include <random>
#include <string>
#include <vector>

#include "device/params.h"
#include "harness.h"
#include "mismatches.h"
#include "reference.h"

namespace foveal::test {
namespace {

using Params = ProductParams;
using Matrix = std::vector<std::array<float, Params::kDepth>>;

constexpr std::array<const char*, Params::kForms> kFormNames{"rows_of", "columns_of", "registers",
                                                             "registers, adding"};
constexpr int kAddingForm = 3;

Matrix small_integers(int rows, unsigned seed) {
  std::mt19937 random(seed);
  Matrix matrix(rows);
  for (auto& row : matrix) {
    for (float& value : row) value = static_cast<float>(random() % 15) - 7;
  }
  return matrix;
}

std::vector<u16> image_of(const Matrix& matrix, Format format, bool transposed) {
  const auto rows = static_cast<int>(matrix.size());
  const TileLayout layout = transposed ? TileLayout{Params::kDepth, rows} : TileLayout{rows, Params::kDepth};
  return layout.image([&](int row, int column) {
    return format.encode(transposed ? matrix[column][row] : matrix[row][column]);
  });
}

std::vector<u16> fragments_of(const Matrix& matrix, Format format) {
  std::vector<u16> fragments;
  for (int thread = 0; thread < Params::kThreads; ++thread) {
    for (int index = 0; index < Params::kDepth / 2; ++index) {
      const Cell cell = fragment_cell(thread, index);
      fragments.push_back(format.encode(matrix[cell.row][cell.column]));
    }
  }
  return fragments;
}

/// Row i of a times row j of b, for every i and j.
std::vector<std::vector<float>> inner_products(const Matrix& a, const Matrix& b) {
  std::vector products(a.size(), std::vector<float>(b.size()));
  for (std::size_t i = 0; i < a.size(); ++i) {
    for (std::size_t j = 0; j < b.size(); ++j) {
      for (int k = 0; k < Params::kDepth; ++k) products[i][j] += a[i][k] * b[j][k];
    }
  }
  return products;
}

void check_results(const std::vector<float>& results, const std::vector<std::vector<float>>& products,
                   int width, int first) {
  for (int form = 0; form < Params::kForms; ++form) {
    Mismatches mismatches(std::string("A from ") + kFormNames[form] + ", B from " + std::to_string(first));
    const float initial = form == kAddingForm ? Params::kInitial : 0;
    for (int thread = 0; thread < Params::kThreads; ++thread) {
      for (int index = 0; index < width / 2; ++index) {
        const auto [row, column] = fragment_cell(thread, index);
        mismatches.compare(results[Params::result_offset(width, form, thread) + index],
                           initial + products[row][first + column], {{"row", row}, {"column", column}});
      }
    }
  }
}

struct Case {
  int width;
  DType dtype;
  bool columns_of_b;
};

std::ostream& operator<<(std::ostream& stream, const Case& test) {
  return stream << test.width << (test.dtype == DType::float16 ? "_f16" : "_bf16")
                << (test.columns_of_b ? "_columns_of_b" : "_rows_of_b");
}

/// Each width has an operand list of its own, but all share the text for types and orientations. So widths
/// take those in turn, which spares three quarters of the compiling, and only the commonest takes them all.
std::vector<Case> cases() {
  std::vector<Case> all;
  for (int width = 16; width <= Params::kMaxWidth; width += 16) {
    for (int variant = 0; variant < 4; ++variant) {
      if (width != 128 && variant != (width / 16 + width / 64) % 4) continue;
      all.push_back({width, variant < 2 ? DType::float16 : DType::bfloat16, variant % 2 == 1});
    }
  }
  return all;
}

class GpuProduct : public testing::TestWithParam<Case> {};

TEST_P(GpuProduct, IsExactForEachFormOfA) {
  const auto [width, dtype, columns_of_b] = GetParam();
  const Kernel kernel(
      "product.cuh", "Product", Params::kThreads,
      cuda::KernelConfig().number("kWidth", width).type("Element", dtype).flag("kColumnsOfB", columns_of_b));
  FOVEAL_SKIP_WITHOUT_GPU(kernel);

  const Format format(dtype);
  const Matrix a = small_integers(Params::kRows, 1);
  const Matrix b = small_integers(Params::kStoredWidth, 2);
  const DeviceArray a_image(image_of(a, format, false));
  const DeviceArray a_transposed_image(image_of(a, format, true));
  const DeviceArray a_fragments(fragments_of(a, format));
  const DeviceArray b_image(image_of(b, format, columns_of_b));
  const auto products = inner_products(a, b);
  for (const int first : {0, 64}) {
    const DeviceArray<float> results(Params::result_offset(width, Params::kForms, 0), 0.5F);
    kernel.run(Params{a_image.data(), a_transposed_image.data(), a_fragments.data(), b_image.data(), first,
                      results.data()},
               Params::kForms);
    check_results(results.read(), products, width, first);
  }
}

INSTANTIATE_TEST_SUITE_P(, GpuProduct, testing::ValuesIn(cases()), testing::PrintToStringParamName());

}  // namespace
}  // namespace foveal::test
