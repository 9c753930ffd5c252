// Tells ThreadSanitizer what GNU's OpenMP runtime guarantees in ways that it cannot see: a parallel region
// starts after the code before it, and ends before the code after it. Preloaded, and itself not instrumented.

#include <dlfcn.h>
#include <sanitizer/tsan_interface.h>

namespace {

using Body = void (*)(void*);

struct Region {
  Body body;
  void* data;
  // Apart, or one thread's end would seem to come before another's start.
  char start = 0;
  char end = 0;
};

void run_in_order(void* argument) {
  Region& region = *static_cast<Region*>(argument);
  __tsan_acquire(&region.start);
  region.body(region.data);
  __tsan_release(&region.end);
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): the runtime's name.
extern "C" void GOMP_parallel(Body body, void* data, unsigned threads, unsigned flags) {
  static const auto original =
      reinterpret_cast<decltype(&GOMP_parallel)>(dlsym(dlopen("libgomp.so.1", RTLD_NOW), "GOMP_parallel"));
  Region region{.body = body, .data = data};
  __tsan_release(&region.start);
  original(run_in_order, &region, threads, flags);
  __tsan_acquire(&region.end);
}
