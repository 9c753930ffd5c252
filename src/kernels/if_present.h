#pragma once

namespace foveal {

/// A base class for members that only some configurations have. NVRTC 13.0 misplaces the members that follow
/// an empty [[no_unique_address]] one.
template <bool kPresent, class Members>
struct IfPresent : Members {};

template <class Members>
struct IfPresent<false, Members> {};

}  // namespace foveal
