// Choices among types, made when a kernel is compiled.
#pragma once

namespace foveal {

/// A base class for members that only some configurations have. NVRTC 13.0 misplaces the members that follow
/// an empty [[no_unique_address]] one.
template <bool kPresent, class Members>
struct IfPresent : Members {};

template <class Members>
struct IfPresent<false, Members> {};

template <bool kFirst, class First, class Second>
struct Choice {
  using Type = First;
};

template <class First, class Second>
struct Choice<false, First, Second> {
  using Type = Second;
};

/// std::conditional_t, for code that has no standard library.
template <bool kFirst, class First, class Second>
using Either = typename Choice<kFirst, First, Second>::Type;

}  // namespace foveal
