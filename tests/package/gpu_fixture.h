// What the tests of the GPU library share.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "kernels/gpu/gemm.h"
#include "kernels/gpu/owned.h"

namespace blockgemm::test {

// Skips the test without a GPU, unless the command line names one with --device=cuda:N.
class GpuTest : public ::testing::Test {
 protected:
  void SetUp() override;

  // Both are valid until either is called again.
  std::unique_ptr<WeightSource> NormalWeight(const WeightShape& shape);
  std::unique_ptr<WeightSource> Mxfp4Ones(int64_t n, int64_t k);

  std::unique_ptr<gpu::PackedWeight> Pack(const WeightSource& source) const;

  gpu::Device device_;
  gpu::Stream stream_;

 private:
  std::vector<uint8_t> data_;
  std::vector<uint8_t> scales_;
};

std::vector<uint16_t> NormalBf16(int64_t count, uint32_t seed);

}  // namespace blockgemm::test
