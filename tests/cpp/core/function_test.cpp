#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>

#include "foveal/foveal.h"

namespace foveal {
namespace {

using Classes = std::array<std::uint8_t, 6>;

/// Of 2 x 3 blocks of 64.
Classes classes_of(const Function& mask) {
  Classes classes{};
  classify_blocks(mask, {64, 64, 128, 192},
                  {.data = classes.data(),
                   .dtype = DType::uint8,
                   .rank = 4,
                   .shape = {1, 1, 2, 3},
                   .strides = {6, 6, 3, 1}});
  return classes;
}

TEST(Function, ReadsItsNumbersAtEachCall) {
  const std::string program = "sub j i\nle %0 int0\nreturn %1";
  EXPECT_EQ(classes_of({.program = program, .integers = {0}}), (Classes{1, 0, 0, 2, 1, 0}));
  EXPECT_EQ(classes_of({.program = program, .integers = {64}}), (Classes{2, 1, 0, 2, 2, 1}));
}

TEST(Function, AFaultyProgramIsRefusedWithItsCause) {
  for (const auto& [program, cause] : std::to_array<std::pair<const char*, const char*>>({
           {"le j i", "has no return"},
           {"le j i\nreturn %0\nle i j", "it follows the return"},
           {"le j %0\nreturn %0", "it names %0, but there are only 0"},
           {"le j int0\nreturn %0", "it names int0"},
           {"le j score\nreturn %0", "score is no operand"},
           {"le j\nreturn %0", "le has 1 operands, but takes 2"},
           {"lookup tensor0 i\nreturn %0", "it names tensor0"},
           {"add j i\nreturn %0", "a mask must return a bool"},
           {"}; trap(); //\nreturn %0", "trap(); is no operand"},
       })) {
    EXPECT_THAT([text = program] { classes_of({.program = text}); },
                testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr(cause)));
  }
}

}  // namespace
}  // namespace foveal
