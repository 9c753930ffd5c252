# Instruction sets are switched on inside the sources (simd/tiles/target.h says why), so there are no -m flags here.
file(GLOB_RECURSE cpu_sources CONFIGURE_DEPENDS *.cpp)
file(GLOB kernel_sources CONFIGURE_DEPENDS ops/append.cpp ops/merge.cpp ops/quantise.cpp simd/isa/*.cpp)
target_sources(foveal PRIVATE ${cpu_sources})

# Contraction would fuse score * scale - largest, which leaves a huge residue when the scores are huge.
# Without traps and errno the compiler may vectorise selections and square roots. -O3 is what keeps a block of
# sums in registers.
set_source_files_properties(${kernel_sources} TARGET_DIRECTORY foveal PROPERTIES SKIP_PRECOMPILE_HEADERS ON
  COMPILE_OPTIONS "-ffp-contract=off;-fno-trapping-math;-fno-math-errno;$<$<NOT:$<CONFIG:Debug>>:-O3>")
