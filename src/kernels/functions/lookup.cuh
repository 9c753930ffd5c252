// A function's reads of the tensors that it captures.
#pragma once

#include "kernels/functions/captures.h"
#include "kernels/ptx/numbers.cuh"
#include "kernels/tiles/if_present.h"

namespace foveal {

template <class Value, class Size>
struct Found {
  Value value;
  /// Its number in a contiguous tensor of that shape, or -1 outside.
  Size element;
};

/// `otherwise` unless it is `inside`. With no branch around it, equal lookups become one load.
template <int kBytes>
FOVEAL_DEVICE auto read_if(bool inside, const char* from, Either<kBytes == 8, u64, u32> otherwise) {
  const u32 flag = inside ? 1 : 0;
  if constexpr (kBytes == 1) {
    asm("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc.u8 %0, [%1]; }"
        : "+r"(otherwise)
        : "l"(from), "r"(flag));
  } else if constexpr (kBytes == 2) {
    asm("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc.u16 %0, [%1]; }"
        : "+r"(otherwise)
        : "l"(from), "r"(flag));
  } else if constexpr (kBytes == 4) {
    asm("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc.u32 %0, [%1]; }"
        : "+r"(otherwise)
        : "l"(from), "r"(flag));
  } else {
    asm("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc.u64 %0, [%1]; }"
        : "+l"(otherwise)
        : "l"(from), "r"(flag));
  }
  return otherwise;
}

/// A negative index counts from the end. Outside the tensor, a float is NaN and anything else is 0.
template <class Element, class Value, class Size, class... Indices>
FOVEAL_DEVICE Found<Value, Size> look_up(const Captures& captures, int offset, Indices... indices) {
  const char* address = captures.at<const char*>(offset);
  const auto* axis = &captures.at<CapturedAxis<Size>>(offset + sizeof(address));
  bool inside = true;
  u64 element = 0;
  [[maybe_unused]] const auto take = [&]<class Index>(Index index) {
    using Bits = Either<sizeof(Index) == 8 || sizeof(Size) == 8, u64, u32>;
    const Bits place = lesser<Bits>(index, static_cast<Bits>(index) + axis->size);
    inside &= place < static_cast<Bits>(axis->size);
    address += static_cast<i64>(static_cast<Size>(place)) * axis->stride;
    element = element * axis->size + place;
    ++axis;
  };
  (take(indices), ...);

  constexpr bool kIsFloat = kSame<Value, float>;
  const auto bits = read_if<sizeof(Element)>(inside, address, kIsFloat ? 0x7fff'ffff : 0);
  const Size number = inside ? static_cast<Size>(element) : -1;
  if constexpr (kIsFloat) {
    return {ptx::element_of<Element>(Vector<u32, 1>{{bits}}, 0), number};
  } else {
    return {static_cast<Value>(static_cast<Element>(bits)), number};
  }
}

}  // namespace foveal
