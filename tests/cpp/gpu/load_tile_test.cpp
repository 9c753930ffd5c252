// Tile loads through a tensor map. No element of a tensor is zero, so every zero is TMA's.
#include <ostream>
#include <utility>
#include <vector>

#include "cuda/families/sm90/tensor_map.h"
#include "cuda/runtime/device.h"
#include "device/params.h"
#include "harness.h"
#include "mismatches.h"
#include "reference.h"

namespace foveal::test {
namespace {

constexpr TileLayout kTile{.rows = 80, .columns = 144};

struct Case {
  const char* name;
  passes::Extent extent;
  int width;
  rules::Strides strides;
  /// Each is loaded, tile by tile, from every head of every batch entry.
  std::vector<rules::Span> spans;
};

std::ostream& operator<<(std::ostream& stream, const Case& test) { return stream << test.name; }

/// [2, 200, 3, width], contiguous.
Case padded(const char* name, int width, std::vector<rules::Span> spans) {
  const i64 row = i64{3} * width;
  return {name, {2, 1, 200, 3}, width, {.outer = 200 * row, .row = row, .head = width}, std::move(spans)};
}

/// A sequence that ends before its tensor does has a negative offset, unless its batch entry makes up for it.
std::vector<Case> cases() {
  return {
      padded("WholeSequences", 192, {{0, 200}}),
      padded("ZerosPastTheWidth", 72, {{0, 200}}),
      padded("NarrowestRows", 8, {{0, 200}}),
      padded("LeftPadding", 128, {{1, 199}, {120, 80}, {199, 1}, {200, 0}}),
      {"FewerRowsThanATile", {2, 1, 5, 2}, 64, {.outer = 640, .row = 128, .head = 64}, {{0, 5}}},
      {"LoneRowWithStrideZero", {2, 1, 1, 2}, 64, {.outer = 128, .row = 0, .head = 64}, {{0, 1}}},
      {"HeadStrideZero", {2, 1, 100, 4}, 64, {.outer = 6400, .row = 64, .head = 0}, {{0, 100}}},
      {"HeadsBeforeRows", {2, 1, 100, 3}, 40, {.outer = 14400, .row = 48, .head = 4800}, {{0, 100}}},
      {"TwoBatchAxes", {6, 3, 90, 1}, 64, {.outer = 5760, .inner = 11520, .row = 64}, {{0, 90}}},
      padded("ZerosPastTheEnd", 128, {{0, 199}, {0, 81}, {0, 80}, {7, 79}, {33, 1}, {50, 0}}),
      {"ShortSequenceAtTheStart", {1, 1, 40000, 1}, 128, {.row = 128}, {{0, 3}, {3, 100}, {39990, 10}}},
      padded("ZerosPastTheWidthAndTheEnd", 72, {{0, 3}, {90, 85}}),
  };
}

u16 element_at(i64 offset) { return static_cast<u16>(1 + offset % 65521); }

i64 offset_of(const rules::Strides& strides, const TileRequest& request, int row) {
  const rules::Sequence& sequence = request.sequence;
  return sequence.outer * strides.outer + sequence.inner * strides.inner + request.head * strides.head +
         (sequence.keys.start + request.first_row + row) * strides.row;
}

std::vector<u16> memory_for(const Case& test) {
  const passes::Extent& extent = test.extent;
  const TileRequest last{
      .sequence = {.outer = extent.batch_size / extent.inner_size - 1, .inner = extent.inner_size - 1},
      .head = extent.heads - 1};
  std::vector<u16> memory(offset_of(test.strides, last, extent.rows - 1) + test.width);
  for (i64 offset = 0; offset < std::ssize(memory); ++offset) memory[offset] = element_at(offset);
  return memory;
}

std::vector<TileRequest> requests_for(const Case& test) {
  std::vector<TileRequest> requests;
  const int inner_size = test.extent.inner_size;
  for (int batch = 0; batch < test.extent.batch_size; ++batch) {
    for (int head = 0; head < test.extent.heads; ++head) {
      for (const rules::Span span : test.spans) {
        const rules::Sequence sequence{
            .batch = batch, .outer = batch / inner_size, .inner = batch % inner_size, .keys = span};
        for (int row = 0; row <= span.length; row += kTile.rows) requests.push_back({sequence, head, row});
      }
    }
  }
  return requests;
}

class GpuLoadTile : public testing::TestWithParam<Case> {};

TEST_P(GpuLoadTile, GivesTheSequenceAndZerosAroundIt) {
  const Kernel kernel("load_tile.cuh", "LoadTile", 128,
                      cuda::KernelConfig().number("kRows", kTile.rows).number("kColumns", kTile.columns));
  FOVEAL_SKIP_WITHOUT_GPU(kernel);

  const Case& test = GetParam();
  const std::vector<TileRequest> requests = requests_for(test);
  const DeviceArray memory(memory_for(test));
  const DeviceArray device_requests(requests);
  const DeviceArray<u16> device_images(requests.size() * kTile.size(), kPoison);
  const cuda::DeviceTensor tensor{{memory.data()}, DType::float16, test.strides, test.extent, test.width};
  const cuda::DeviceScope scope(0);
  kernel.run(LoadTileParams{cuda::sm90::tile_source(tensor, kTile.rows, nullptr), device_requests.data(),
                            device_images.data()},
             std::ssize(requests));

  const std::vector<u16> images = device_images.read();
  const u16* image = images.data();
  Mismatches inside("inside the sequence");
  Mismatches outside("past the sequence's end or width");
  for (const TileRequest& request : requests) {
    const rules::Span span = request.sequence.keys;
    for (int row = 0; row < kTile.rows; ++row) {
      for (int column = 0; column < kTile.stored_columns(); ++column) {
        const bool exists = request.first_row + row < span.length && column < test.width;
        (exists ? inside : outside)
            .compare(image[kTile.index(row, column)],
                     exists ? element_at(offset_of(test.strides, request, row) + column) : 0,
                     {{"batch", request.sequence.batch},
                      {"head", request.head},
                      {"start", span.start},
                      {"length", span.length},
                      {"row", request.first_row + row},
                      {"column", column}});
      }
    }
    image += kTile.size();
  }
}

INSTANTIATE_TEST_SUITE_P(, GpuLoadTile, testing::ValuesIn(cases()), testing::PrintToStringParamName());

}  // namespace
}  // namespace foveal::test
