# Instruction sets are switched on inside the sources (simd/target.h says why), so there are no -m flags here.
set(kernel_sources append.cpp merge.cpp simd/baseline.cpp simd/avx2.cpp simd/avx512.cpp
  simd/softmax_baseline.cpp simd/softmax_avx2.cpp simd/softmax_avx512.cpp)
target_sources(foveal PRIVATE
  backend.cpp dispatch.cpp grid_sums.cpp masks.cpp padding.cpp parallel.cpp schedule.cpp splits.cpp waves.cpp
  softmax.cpp ${kernel_sources})

# Contraction would fuse score * scale - largest, which leaves a huge residue when the scores are huge.
# Without traps and errno the compiler may vectorise selections and square roots. -O3 is what keeps a block of
# sums in registers.
set_source_files_properties(${kernel_sources} TARGET_DIRECTORY foveal PROPERTIES SKIP_PRECOMPILE_HEADERS ON
  COMPILE_OPTIONS "-ffp-contract=off;-fno-trapping-math;-fno-math-errno;$<$<NOT:$<CONFIG:Debug>>:-O3>")
