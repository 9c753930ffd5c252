// Tiles in registers, and their ways to and from memory.
#include <bit>
#include <numeric>
#include <string>
#include <vector>

#include "device/params.h"
#include "harness.h"
#include "mismatches.h"
#include "reference.h"

namespace foveal::test {
namespace {

/// A finite number in both formats, and a different one for each cell: 0x100 times the row plus the column,
/// apart from the sign bit.
u16 label(int row, int column) { return static_cast<u16>(row / 64 << 15 | row % 64 << 8 | column); }

std::vector<float> labelled_fragments(int threads, int columns, Format format) {
  std::vector<float> fragments;
  for (int thread = 0; thread < threads; ++thread) {
    for (int index = 0; index < columns / 2; ++index) {
      const Cell cell = fragment_cell(thread, index);
      fragments.push_back(format.decode(label(cell.row, cell.column)));
    }
  }
  return fragments;
}

std::string dtype_name(const testing::TestParamInfo<DType>& test) {
  if (test.param == DType::float32) return "f32";
  return test.param == DType::float16 ? "f16" : "bf16";
}

TEST(GpuSharedTile, ReadsAndWritesRowsInTheSwizzledLayout) {
  using Params = SharedTileParams;
  const Kernel kernel("tiles.cuh", "ReadAndWriteRows", Params::kThreads);
  FOVEAL_SKIP_WITHOUT_GPU(kernel);

  constexpr TileLayout kTile{Params::kRows, Params::kColumns};
  constexpr int kPerThread = Params::kColumns / 2;
  const std::vector<u16> image = kTile.image(label);
  const DeviceArray device_image(image);
  const DeviceArray fragments(labelled_fragments(Params::kThreads, Params::kColumns, Format(DType::float16)));
  const DeviceArray<u16> device_read(std::size_t{Params::kThreads} * kPerThread, kPoison);
  const DeviceArray<u16> device_written(image.size(), 0);
  kernel.run(Params{device_image.data(), device_read.data(), fragments.data(), device_written.data()});

  const std::vector<u16> read = device_read.read();
  Mismatches reading("read_rows");
  for (int i = 0; i < std::ssize(read); ++i) {
    const auto [row, column] = fragment_cell(i / kPerThread, i % kPerThread);
    reading.compare(read[i], label(row, column), {{"row", row}, {"column", column}});
  }
  const std::vector<u16> written = device_written.read();
  Mismatches writing("to_operand and write_rows");
  for (int row = 0; row < kTile.rows; ++row) {
    for (int column = 0; column < kTile.stored_columns(); ++column) {
      const int index = kTile.index(row, column);
      writing.compare(written[index], image[index], {{"row", row}, {"column", column}});
    }
  }
}

class GpuReadColumns : public testing::TestWithParam<DType> {};

TEST_P(GpuReadColumns, GivesTheTransposedTile) {
  using Params = ColumnsParams;
  const Kernel kernel("tiles.cuh", "ReadColumns", Params::kThreads,
                      cuda::KernelConfig().type("Element", GetParam()));
  FOVEAL_SKIP_WITHOUT_GPU(kernel);

  constexpr int kPerThread = Params::kRows / 2;
  const DeviceArray image(TileLayout{Params::kRows, Params::kColumns}.image(label));
  const DeviceArray<float> device_fragments(std::size_t{Params::kThreads} * kPerThread, 1000);
  kernel.run(Params{image.data(), device_fragments.data()});

  const Format format(GetParam());
  const std::vector<float> fragments = device_fragments.read();
  Mismatches mismatches("read_columns");
  for (int i = 0; i < std::ssize(fragments); ++i) {
    const auto [column, row] = fragment_cell(i / kPerThread, i % kPerThread);
    mismatches.compare(std::bit_cast<u32>(fragments[i]),
                       std::bit_cast<u32>(format.decode(label(row, column))),
                       {{"stored row", row}, {"stored column", column}});
  }
}

INSTANTIATE_TEST_SUITE_P(, GpuReadColumns, testing::Values(DType::float16, DType::bfloat16), dtype_name);

TEST(GpuStoreFloats, PutsFourFloatsAtTheAddressInOrder) {
  constexpr int kThreads = StoreFloatsParams::kThreads;
  const Kernel kernel("tiles.cuh", "StoreFloats", kThreads);
  FOVEAL_SKIP_WITHOUT_GPU(kernel);

  std::vector<float> fragments(std::size_t{4} * kThreads);
  std::iota(fragments.begin(), fragments.end(), 1.0F);
  const DeviceArray device_fragments(fragments);
  const DeviceArray<float> device_image(fragments.size(), 0);
  kernel.run(StoreFloatsParams{device_fragments.data(), device_image.data()});

  const std::vector<float> image = device_image.read();
  Mismatches mismatches("store_floats");
  for (int i = 0; i < std::ssize(image); ++i) {
    mismatches.compare(image[i], fragments[4 * (kThreads - 1 - i / 4) + i % 4], {{"element", i}});
  }
}

u32 slots_in(Interval interval, int lane, int width) {
  u32 slots = 0;
  for (int slot = 0; slot < width / 4; ++slot) {
    const int column = fragment_cell(lane, slot / 2 * 4 + slot % 2).column;
    if (interval.begin <= column && column < interval.end) slots |= 1U << slot;
  }
  return slots;
}

TEST(GpuSlotsWithin, MarksExactlyTheColumnsOfTheInterval) {
  const Kernel kernel("tiles.cuh", "SlotsWithin", 32);
  FOVEAL_SKIP_WITHOUT_GPU(kernel);

  std::vector<int> bounds{-(1 << 30), 1 << 30};
  for (int bound = -2; bound <= 136; ++bound) bounds.push_back(bound);
  std::vector<Interval> intervals;
  for (const int begin : bounds) {
    for (const int end : bounds) intervals.push_back({begin, end});
  }
  const DeviceArray device_intervals(intervals);
  const DeviceArray<u32> device_slots(intervals.size() * 32 * SlotsParams::kWidths, 0xdeadbeef);
  kernel.run(SlotsParams{device_intervals.data(), device_slots.data()}, std::ssize(intervals));

  const std::vector<u32> slots = device_slots.read();
  auto actual = slots.begin();
  Mismatches mismatches("slots_within");
  for (const Interval interval : intervals) {
    for (int lane = 0; lane < 32; ++lane) {
      for (int which = 0; which < SlotsParams::kWidths; ++which) {
        const int width = SlotsParams::width(which);
        mismatches.compare(
            *actual++, slots_in(interval, lane, width),
            {{"width", width}, {"begin", interval.begin}, {"end", interval.end}, {"lane", lane}});
      }
    }
  }
}

struct Store {
  int columns;
  int first_column;
  int width;
  int first_row;
  int length;
};

/// Stores into batch entry 1, head 1 of a poisoned [2, 140, 3, width + 8] tensor, and checks all of it.
template <class Bits>
void check_store(const Kernel& kernel, DType dtype, const Store& store) {
  constexpr int kRows = 140;
  constexpr int kHeads = 3;
  constexpr int kStart = 5;
  constexpr auto kUntouched = static_cast<Bits>(~0U);
  const Format format(dtype == DType::float32 ? DType::float16 : dtype);
  const i64 pitch = store.width + 8;
  const rules::Strides strides{
      .outer = pitch * kHeads * kRows, .row = pitch * kHeads, .head = pitch, .channel = 1};
  const DeviceArray<Bits> memory(2 * strides.outer, kUntouched);
  const DeviceArray fragments(labelled_fragments(128, store.columns, format));
  kernel.run(StoreParams{.tensor = {memory.data(), strides, store.width},
                         .sequence = {.batch = 1, .outer = 1, .queries = {kStart, store.length}},
                         .head = 1,
                         .first_row = store.first_row,
                         .first_column = store.first_column,
                         .columns = store.columns,
                         .fragments = fragments.data()});

  std::vector<Bits> expected(2 * strides.outer, kUntouched);
  for (int row = 0; row < 64 && store.first_row + row < store.length; ++row) {
    Bits* place = &expected[strides.outer + (kStart + store.first_row + row) * strides.row + pitch +
                            store.first_column];
    for (int column = 0; column < store.columns && store.first_column + column < store.width; ++column) {
      const u16 bits = label(row, column);
      place[column] = sizeof(Bits) == 2 ? bits : std::bit_cast<u32>(format.decode(bits));
    }
  }
  const std::vector<Bits> actual = memory.read();
  Mismatches mismatches(std::to_string(store.columns) + " columns at row " + std::to_string(store.first_row) +
                        ", column " + std::to_string(store.first_column) + " of a sequence of " +
                        std::to_string(store.length) + " x " + std::to_string(store.width));
  for (i64 i = 0; i < std::ssize(actual); ++i) {
    mismatches.compare(actual[i], expected[i],
                       {{"batch", i / strides.outer},
                        {"row", i / strides.row % kRows - kStart},
                        {"head", i / pitch % kHeads},
                        {"column", i % pitch}});
  }
}

std::vector<Store> stores() {
  std::vector<Store> all{
      {128, 128, 256, 0, 64}, {128, 128, 168, 0, 64}, {80, 64, 136, 0, 64}, {128, 128, 104, 0, 64}};
  for (const int columns : {16, 80, 128}) {
    for (int width = 8; width <= columns; width += 8) all.push_back({columns, 0, width, 0, 130});
    for (const int length : {0, 64, 65, 71, 72, 73, 81, 127})
      all.push_back({columns, 0, columns, 64, length});
  }
  return all;
}

class GpuStoreRows : public testing::TestWithParam<DType> {};

TEST_P(GpuStoreRows, WritesTheSequenceAndNothingElse) {
  const DType dtype = GetParam();
  const Kernel kernel("tiles.cuh", "StoreRows", 128, cuda::KernelConfig().type("Element", dtype));
  FOVEAL_SKIP_WITHOUT_GPU(kernel);

  for (const Store& store : stores()) {
    const auto check = dtype == DType::float32 ? &check_store<u32> : &check_store<u16>;
    check(kernel, dtype, store);
    if (HasFailure()) return;
  }
}

INSTANTIATE_TEST_SUITE_P(, GpuStoreRows, testing::Values(DType::float16, DType::bfloat16, DType::float32),
                         dtype_name);

}  // namespace
}  // namespace foveal::test
