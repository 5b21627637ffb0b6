#pragma once

#include <malloc.h>

namespace blockgemm {

// For the start of a program that moves large messages. By default glibc gives each large buffer
// back to the kernel, and the next message pays a page fault for every 4 KiB of it.
inline void KeepFreedBuffers() {
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 64 << 20);
}

}  // namespace blockgemm
