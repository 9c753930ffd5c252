// Lanes trade keep bits instead of drawing their own, and must end up with those of the rule.
#include <numeric>
#include <string>
#include <tuple>
#include <vector>

#include "device/params.h"
#include "harness.h"
#include "mismatches.h"
#include "reference.h"

namespace foveal::test {
namespace {

constexpr int kThreads = 128;

void check_tile(const Kernel& kernel, int columns, bool transposed, DropParams params) {
  const std::vector<long> state{0x123456789abcdef, 44};
  params.terms.state = {.data = state.data(), .is_int64 = true};
  const rules::Dropout rule(params.terms, params.origin, params.sequence, params.head);

  const int per_thread = columns / 2;
  std::vector<float> before(static_cast<std::size_t>(kThreads) * per_thread);
  std::iota(before.begin(), before.end(), 1.0F);
  const DeviceArray device_state(state);
  const DeviceArray fragments(before);
  params.terms.state.data = device_state.data();
  params.fragments = fragments.data();
  kernel.run(params);

  const std::vector<float> after = fragments.read();
  Mismatches mismatches("threshold " + std::to_string(params.terms.threshold));
  for (int i = 0; i < std::ssize(after); ++i) {
    const Cell cell = fragment_cell(i / per_thread, i % per_thread);
    const int row = params.first_row + cell.row;
    const int column = params.first_column + cell.column;
    const int query = transposed ? column : row;
    const int key = transposed ? row : column;
    mismatches.compare(after[i], rule.keeps(query, key) ? before[i] : 0, {{"query", query}, {"key", key}});
  }
}

class GpuKeptSlots : public testing::TestWithParam<std::tuple<int, bool>> {};

TEST_P(GpuKeptSlots, DropWhatTheRuleDrops) {
  const auto [columns, transposed] = GetParam();
  const Kernel kernel("dropout.cuh", "Drop", kThreads,
                      cuda::KernelConfig().number("kColumns", columns).flag("kTransposed", transposed));
  FOVEAL_SKIP_WITHOUT_GPU(kernel);

  // Thresholds without ties, with them, and that keep nothing.
  for (const int threshold : {0x8000, 0x4d37, rules::DropoutTerms::kLevels}) {
    check_tile(kernel, columns, transposed, {.terms = {threshold}});
    check_tile(kernel, columns, transposed,
               {.terms = {threshold},
                .origin = {.batch = 3, .head = 5, .query = 48, .key = 1040},
                .sequence = {.batch = 2},
                .head = 7,
                .first_row = 192,
                .first_column = 3 * columns});
  }
}

INSTANTIATE_TEST_SUITE_P(, GpuKeptSlots, testing::Combine(testing::Values(64, 80, 128), testing::Bool()),
                         [](const auto& test) {
                           return std::to_string(std::get<0>(test.param)) +
                                  (std::get<1>(test.param) ? "_queries" : "_keys");
                         });

}  // namespace
}  // namespace foveal::test
