// Conversions and elementary functions. The error bounds are those of the PTX manual.
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "device/params.h"
#include "harness.h"
#include "mismatches.h"
#include "reference.h"

namespace foveal::test {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr int kPatterns = 1 << 16;
constexpr std::array kDTypes{DType::float16, DType::bfloat16};
constexpr std::array kDTypeNames{"fp16", "bf16"};

u32 bits_of(float value) { return std::bit_cast<u32>(std::isnan(value) ? kNan : value); }

TEST(ReferenceFormat, AgreesWithKnownEncodings) {
  const Format fp16(DType::float16);
  EXPECT_EQ(fp16.encode(-1), 0xbc00);
  EXPECT_EQ(fp16.encode(65519), 0x7bff);
  EXPECT_EQ(fp16.encode(65520), 0x7c00);
  EXPECT_EQ(fp16.encode(2049), 0x6800);
  EXPECT_EQ(fp16.encode(2051), 0x6802);
  EXPECT_EQ(fp16.decode(1), 0x1p-24F);
  const Format bf16(DType::bfloat16);
  Mismatches mismatches("reference formats");
  for (int pattern = 0; pattern < kPatterns; ++pattern) {
    const auto bits = static_cast<u16>(pattern);
    mismatches.compare(bits_of(bf16.decode(bits)), bits_of(std::bit_cast<float>(pattern << 16)),
                       {{"bits", bits}});
    for (const Format format : {fp16, bf16}) {
      const float value = format.decode(bits);
      if (!std::isnan(value)) mismatches.compare(format.encode(value), bits, {{"round trip of", bits}});
    }
  }
}

class GpuNumbers : public testing::Test {
 protected:
  static constexpr int kThreads = 256;

  void SetUp() override { FOVEAL_SKIP_WITHOUT_GPU(kernel_); }

  [[nodiscard]] std::vector<NumberResults> evaluate(std::vector<NumberInputs> inputs) const {
    inputs.resize(round_up<std::size_t>(inputs.size(), kThreads));
    const DeviceArray device_inputs(inputs);
    const DeviceArray<NumberResults> results(inputs.size(), {});
    kernel_.run(NumbersParams{device_inputs.data(), results.data()}, std::ssize(inputs) / kThreads);
    return results.read();
  }

  /// Checks `function` at spread(t), for t from -120 to 120.
  template <class Spread, class Exact, class Bound>
  void check_function(const char* name, float NumberResults::* function, Spread spread, Exact exact,
                      Bound bound) const {
    std::vector<NumberInputs> inputs;
    for (int step = -12000; step <= 12000; ++step)
      inputs.push_back({.x = static_cast<float>(spread(step / 100.0))});
    const auto results = evaluate(inputs);
    Mismatches mismatches(name);
    for (int i = 0; i < std::ssize(inputs); ++i) {
      const double actual = results[i].*function;
      const double expected = exact(double{inputs[i].x});
      mismatches.record(std::abs(actual - expected) <= bound(expected), actual, expected, {{"input", i}});
    }
  }

 private:
  Kernel kernel_{"numbers.cuh", "Numbers", kThreads, cuda::KernelConfig().number("kThreads", kThreads)};
};

TEST_F(GpuNumbers, WidenIsExactForEveryPattern) {
  const auto results = evaluate(std::vector<NumberInputs>(kPatterns));
  for (int type = 0; type < 2; ++type) {
    Mismatches mismatches(kDTypeNames[type]);
    for (int bits = 0; bits < kPatterns; ++bits) {
      mismatches.compare(bits_of(results[bits].widened[type]),
                         bits_of(Format(kDTypes[type]).decode(static_cast<u16>(bits))), {{"pattern", bits}});
    }
  }
}

TEST_F(GpuNumbers, UnpackIsExactForEveryPatternInEitherHalf) {
  std::vector<NumberInputs> inputs(kPatterns);
  for (u32 bits = 0; bits < kPatterns; ++bits) inputs[bits].low = bits | (bits ^ 0x5a3c) << 16;
  const auto results = evaluate(inputs);
  for (int type = 0; type < 2; ++type) {
    const Format format(kDTypes[type]);
    Mismatches mismatches(kDTypeNames[type]);
    for (int i = 0; i < kPatterns; ++i) {
      for (int half = 0; half < 2; ++half) {
        const auto bits = static_cast<u16>(inputs[i].low >> (16 * half));
        mismatches.compare(bits_of(results[i].unpacked[type][half]), bits_of(format.decode(bits)),
                           {{"half", half}, {"pattern", bits}});
      }
    }
  }
}

TEST_F(GpuNumbers, WidenPairIsExactForEveryByteInEachPlace) {
  std::vector<NumberInputs> inputs(256);
  for (u32 byte = 0; byte < 256; ++byte) inputs[byte].low = byte * 0x01010101 ^ 0xc35a3c00;
  const auto results = evaluate(inputs);
  const auto expect_exact = [&](const char* name, int type, auto pairs_of) {
    Mismatches mismatches(name);
    for (int i = 0; i < 256 * 4; ++i) {
      const u32 byte = inputs[i / 4].low >> (i % 4 * 8) & 0xff;
      const auto widened = static_cast<u16>(pairs_of(results[i / 4])[i % 4 / 2] >> (i % 2 * 16));
      mismatches.compare(bits_of(Format(kDTypes[type]).decode(widened)), bits_of(decode_e4m3(byte)),
                         {{"place", i % 4}, {"pattern", byte}});
    }
  };
  expect_exact("fp16", 0, [](const auto& result) { return result.widened_pairs[0]; });
  expect_exact("bf16", 1, [](const auto& result) { return result.widened_pairs[1]; });
  expect_exact("by bits", 0, [](const auto& result) { return result.pairs_widened_by_bits; });
}

TEST_F(GpuNumbers, PackAndNarrowRoundToNearestEven) {
  for (int type = 0; type < 2; ++type) {
    const Format format(kDTypes[type]);
    std::vector<NumberInputs> inputs{{65519, 65520}, {std::numeric_limits<float>::max(), -1e-30F}};
    for (int bits = 0; bits + 1 < kPatterns; ++bits) {
      const float value = format.decode(static_cast<u16>(bits));
      const float tie = value / 2 + format.decode(static_cast<u16>(bits + 1)) / 2;
      inputs.push_back({value, -tie});
      inputs.push_back({tie, std::nextafter(tie, -kInfinity)});
      inputs.push_back({std::nextafter(tie, kInfinity), -value});
    }
    const auto results = evaluate(inputs);
    Mismatches mismatches(kDTypeNames[type]);
    // A NaN may have any sign and payload.
    const auto canonical = [&](u32 bits) { return format.encode(format.decode(static_cast<u16>(bits))); };
    for (int i = 0; i < std::ssize(inputs); ++i) {
      const u32 pair = results[i].packed[type];
      mismatches.compare(canonical(pair), format.encode(inputs[i].x), {{"low half of input", i}});
      mismatches.compare(canonical(pair >> 16), format.encode(inputs[i].y), {{"high half of input", i}});
      mismatches.compare(canonical(results[i].narrowed[type]), format.encode(inputs[i].x),
                         {{"narrowed input", i}});
    }
  }
}

TEST_F(GpuNumbers, FunctionsKeepTheirErrorBounds) {
  const auto power = [](double x) { return std::exp2(x); };
  const auto ulp = [](double x) { return std::ldexp(1.0, std::ilogb(x) - 23); };
  // The manual counts from the correctly rounded result, which is itself half a unit off.
  check_function(
      "exp2", &NumberResults::exp2, [](double x) { return x; }, power,
      [&](double y) { return 2.5 * ulp(y); });
  check_function(
      "log2", &NumberResults::log2, power, [](double x) { return std::log2(x); },
      [](double y) { return 0x1p-22 * std::fmax(1, std::abs(y)); });
  check_function(
      "reciprocal", &NumberResults::reciprocal, power, [](double x) { return 1 / x; },
      [&](double y) { return 1.5 * ulp(y); });
  check_function(
      "sqrt", &NumberResults::sqrt, power, [](double x) { return std::sqrt(x); },
      [](double y) { return 1.5 * 0x1p-23 * y; });
}

TEST_F(GpuNumbers, TanhKeepsItsAbsoluteAndRelativeErrorBounds) {
  const auto exact = [](double x) { return std::tanh(x); };
  // The bounds of exp2 and reciprocal, with the roundings, add up to 4.1e-7. They come to 3.1e-7 at 1/16,
  // where the series takes over and the relative error is greatest.
  const auto bound = [](double y) { return std::fmin(0x1p-21, 0x1p-17 * std::abs(y)); };
  const auto check = [&](const char* name, auto spread) {
    check_function(name, &NumberResults::tanh, spread, exact, bound);
  };
  check("tanh up to 12", [](double t) { return t / 10; });
  check("tanh around the change of formula", [](double t) { return t / 1000; });
  check("tanh of positive powers", [](double t) { return std::exp2(t); });
  check("tanh of negative powers", [](double t) { return -std::exp2(t); });
}

TEST_F(GpuNumbers, TanhForFp32KeepsItsRelativeErrorNearZero) {
  const auto exact = [](double x) { return std::tanh(x); };
  // tanh(1/2) is 0.462.
  const auto bound = [](double y) { return std::abs(y) < 0.46 ? 0x1p-23 * std::abs(y) : 0x1p-21; };
  check_function("tanh up to 1.2", &NumberResults::fp32_tanh, [](double t) { return t / 100; }, exact, bound);
}

TEST_F(GpuNumbers, TanhSaturatesAtOneAndKeepsANan) {
  const auto results = evaluate({{0}, {100}, {-100}, {kInfinity}, {-kInfinity}, {kNan}});
  EXPECT_EQ(results[0].tanh, 0);
  EXPECT_EQ(results[1].tanh, 1);
  EXPECT_EQ(results[2].tanh, -1);
  EXPECT_EQ(results[3].tanh, 1);
  EXPECT_EQ(results[4].tanh, -1);
  EXPECT_TRUE(std::isnan(results[5].tanh));
}

TEST_F(GpuNumbers, FunctionsAreExactWhereTheSoftmaxNeedsIt) {
  const auto results = evaluate({{-kInfinity}, {0}, {1}, {-200}, {kNan}});
  EXPECT_EQ(results[0].exp2, 0);
  EXPECT_EQ(results[1].exp2, 1);
  EXPECT_EQ(results[3].exp2, 0);
  EXPECT_TRUE(std::isnan(results[4].exp2));
  EXPECT_EQ(results[1].log2, -kInfinity);
  EXPECT_EQ(results[2].log2, 0);
  EXPECT_EQ(results[1].reciprocal, kInfinity);
  EXPECT_EQ(results[2].reciprocal, 1);
  EXPECT_EQ(results[1].sqrt, 0);
  EXPECT_EQ(results[2].abs, 1);
  EXPECT_EQ(results[3].abs, 200);
  EXPECT_EQ(results[0].infinity, kInfinity);
}

TEST_F(GpuNumbers, MaxIgnoresANan) {
  const auto results = evaluate({{1, 2}, {-1, -2}, {kNan, -3}, {-4, kNan}, {-kInfinity, kNan}});
  EXPECT_EQ(results[0].max, 2);
  EXPECT_EQ(results[1].max, -1);
  EXPECT_EQ(results[2].max, -3);
  EXPECT_EQ(results[3].max, -4);
  EXPECT_EQ(results[4].max, -kInfinity);
}

TEST_F(GpuNumbers, OnlyFusedIsFused) {
  // The square is 1 + 2^-12 + 2^-26. Only a fused multiply-add keeps the last term.
  constexpr float kFactor = 1 + 0x1p-13F;
  const NumberResults result = evaluate({{kFactor, kFactor, -1}})[0];
  EXPECT_EQ(result.product_plus_z, 0x1p-12F);
  EXPECT_EQ(result.sum_of_product, 0x1p-12F);
  EXPECT_EQ(result.fused, 0x1p-12F + 0x1p-26F);
}

TEST_F(GpuNumbers, LowBitsGoesFromNoneToAll) {
  const auto results = evaluate(std::vector<NumberInputs>(33));
  Mismatches mismatches("low_bits");
  for (int count = 0; count <= 32; ++count) {
    mismatches.compare(results[count].low_bits, static_cast<u32>((u64{1} << count) - 1), {{"count", count}});
  }
}

TEST_F(GpuNumbers, PickBytesMakesEveryChoice) {
  // Bytes with the top bit set would show a sign being spread.
  constexpr std::array<u32, 8> kBytes{0x10, 0xa1, 0x32, 0xc3, 0xd4, 0x65, 0xf6, 0x07};
  std::vector<NumberInputs> inputs(1 << 12, {.low = 0xc332a110, .high = 0x07f665d4});
  std::vector<u32> expected(inputs.size());
  for (u32 i = 0; i < inputs.size(); ++i) {
    for (int byte = 0; byte < 4; ++byte) {
      const u32 source = (i >> (3 * byte)) % 8;
      inputs[i].choice |= source << (4 * byte);
      expected[i] |= kBytes[source] << (8 * byte);
    }
  }
  const auto results = evaluate(inputs);
  Mismatches mismatches("pick_bytes");
  for (u32 i = 0; i < inputs.size(); ++i) {
    mismatches.compare(results[i].picked_bytes, expected[i], {{"choice", inputs[i].choice}});
  }
}

TEST_F(GpuNumbers, CountBitsCountsTheWholeWord) {
  std::vector<NumberInputs> inputs{{.low = 0}, {.low = ~0U}, {.low = 1U << 31}};
  std::mt19937 random(1);
  while (inputs.size() < 1000) inputs.push_back({.low = static_cast<u32>(random())});
  const auto results = evaluate(inputs);
  Mismatches mismatches("count_bits");
  for (u32 i = 0; i < inputs.size(); ++i) {
    mismatches.compare(results[i].bit_count, std::popcount(inputs[i].low), {{"word", inputs[i].low}});
  }
}

}  // namespace
}  // namespace foveal::test
