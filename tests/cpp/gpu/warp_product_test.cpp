// mma.sync, cp.async and vector reductions, on small integers, whose sums are exact in any order.
#include <random>
#include <utility>
#include <vector>

#include "device/params.h"
#include "harness.h"
#include "mismatches.h"
#include "reference.h"

namespace foveal::test {
namespace {

using Params = WarpProductParams;
constexpr int kSize = Params::kSize;
constexpr int kLanes = 32;

class SmallIntegers {
 public:
  SmallIntegers(int rows, unsigned seed) {
    std::mt19937 random(seed);
    for (int i = 0; i < rows * kSize; ++i) values_.push_back(static_cast<float>(random() % 15) - 7);
  }

  [[nodiscard]] float at(int row, int column) const { return values_[row * kSize + column]; }

 private:
  std::vector<float> values_;
};

float expected_sum(const SmallIntegers& a, const SmallIntegers& b, Cell cell, bool with_rows) {
  float sum = 0;
  for (int step = 0; step < Params::kSteps; ++step) {
    for (int k = 0; k < kSize; ++k) {
      const auto [row, column] = with_rows ? Cell{cell.column, k} : Cell{k, cell.column};
      if (step + 1 < Params::kSteps || row < Params::kRowsInLastStep)
        sum += a.at(cell.row, k) * b.at(step * kSize + row, column);
    }
  }
  return sum;
}

class GpuWarpProduct : public testing::TestWithParam<DType> {};

TEST_P(GpuWarpProduct, IsExactWithRowsAndWithColumns) {
  const Kernel kernel("warp_product.cuh", "WarpProduct", kLanes,
                      cuda::KernelConfig().type("Element", GetParam()));
  FOVEAL_SKIP_WITHOUT_GPU(kernel);

  const Format format(GetParam());
  const SmallIntegers a(16, 1);
  const SmallIntegers b(Params::kSteps * kSize, 2);
  std::vector<u16> a_bits;
  std::vector<u16> b_bits;
  for (int i = 0; i < 16 * kSize; ++i) {
    const Cell cell = fragment_cell(i / (kSize / 2), i % (kSize / 2));
    a_bits.push_back(format.encode(a.at(cell.row, cell.column)));
  }
  b_bits.resize(std::size_t{Params::kSteps} * kSize * kSize);
  for (int i = 0; std::cmp_less(i, b_bits.size()); ++i) b_bits[i] = format.encode(b.at(i / kSize, i % kSize));

  constexpr int kBlocks = 3;
  const DeviceArray a_fragments(a_bits);
  const DeviceArray b_rows(b_bits);
  const DeviceArray<float> sums(std::size_t{kLanes} * kSize, 0.5F);
  kernel.run(Params{a_fragments.data(), b_rows.data(), sums.data()}, kBlocks);

  const std::vector<float> results = sums.read();
  Mismatches mismatches("sums");
  for (int i = 0; i < kLanes * kSize; ++i) {
    const bool with_rows = i % kSize < kSize / 2;
    const Cell cell = fragment_cell(i / kSize, i % (kSize / 2));
    mismatches.compare(results[i], 0.5F + kBlocks * expected_sum(a, b, cell, with_rows),
                       {{"with rows", with_rows}, {"row", cell.row}, {"column", cell.column}});
  }
}

INSTANTIATE_TEST_SUITE_P(, GpuWarpProduct, testing::Values(DType::float16, DType::bfloat16));

}  // namespace
}  // namespace foveal::test
