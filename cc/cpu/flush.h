#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace tf_gelu::cpu {

// Makes this thread round to nearest and flush subnormals for the length of a scope. Results are
// then the same on every thread, and the far tail does not slow the processor down.
class ScopedFlush {
 public:
  ScopedFlush() { Set(kFlush); }
  ~ScopedFlush() { Set(saved_); }

 private:
#ifdef __x86_64__
  static constexpr uint64_t kFlush = 0x9fc0;  // MXCSR: FTZ, DAZ, all exceptions masked
  static uint64_t Get() { return _mm_getcsr(); }
  static void Set(uint64_t mode) { _mm_setcsr(mode); }
#else
  static constexpr uint64_t kFlush = 1 << 24;  // FPCR: FZ
  static uint64_t Get() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void Set(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#endif
  const uint64_t saved_ = Get();
};

}  // namespace tf_gelu::cpu
