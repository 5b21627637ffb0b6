// Tables, sizes and progress, for people to read.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "kernels/weight.h"

namespace blockgemm::cli {

using Table = std::vector<std::vector<std::string>>;

// To standard output, with the columns aligned.
void Print(const Table& table);

// "1.5 GB", in powers of 1000.
std::string ByteText(int64_t bytes);
// "4096x1024", or "8x4096x1024" for a stack.
std::string ShapeText(const WeightShape& shape);
// "nvfp4", or "fp8_tensor:e5m2" where the element is not the format's usual one.
std::string FormatText(const WeightShape& shape);

// Draws on standard error if that is a terminal, and erases itself at the end. Thread-safe.
class ProgressBar {
 public:
  ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  void Show(int64_t done, int64_t total, std::string_view label);

 private:
  const bool visible_;
  absl::Mutex mutex_;
  absl::Time next_draw_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
};

}  // namespace blockgemm::cli
