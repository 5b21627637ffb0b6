#include "tests/package/gpu_fixture.h"

#include <iostream>
#include <optional>
#include <random>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "kernels/formats/codec.h"
#include "kernels/parallel.h"
#include "kernels/source.h"

namespace blockgemm::test {
namespace {

std::optional<int> named_ordinal;

}  // namespace

void GpuTest::SetUp() {
  const absl::StatusOr<gpu::Device> device = gpu::OpenDevice(named_ordinal.value_or(0));
  if (!device.ok() && !named_ordinal.has_value()) GTEST_SKIP() << device.status();
  ASSERT_EQ(device.status(), absl::OkStatus());
  device_ = *device;
  stream_ = gpu::CreateStream().value();
}

std::unique_ptr<WeightSource> GpuTest::NormalWeight(const WeightShape& shape) {
  const std::vector<uint16_t> values = NormalBf16(shape.l * shape.n * shape.k, /*seed=*/100);
  const auto* bytes = reinterpret_cast<const uint8_t*>(values.data());
  data_.assign(bytes, bytes + values.size() * sizeof(uint16_t));
  return MakeDenseSource({.shape = shape}, DType::kBf16, data_).value();
}

std::unique_ptr<WeightSource> GpuTest::Mxfp4Ones(int64_t n, int64_t k) {
  data_.assign(n * CodeBytesPerRow(Element::kE2M1, k), 0x22);
  scales_.assign(n * ScalesPerRow(Format::kMxfp4, k), 127);
  return MakeQuantizedSource({.shape = {.n = n, .k = k}}, data_, scales_).value();
}

std::unique_ptr<gpu::PackedWeight> GpuTest::Pack(const WeightSource& source) const {
  return gpu::PackedWeight::Load(device_, source, ThreadsOrCores(0)).value();
}

std::vector<uint16_t> NormalBf16(int64_t count, uint32_t seed) {
  std::minstd_rand generator(seed);
  std::normal_distribution<float> normal;
  std::vector<uint16_t> values(count);
  for (uint16_t& value : values) value = EncodeBf16(normal(generator));
  return values;
}

}  // namespace blockgemm::test

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  for (int i = 1; i < argc; ++i) {
    absl::string_view argument = argv[i];
    if (!absl::ConsumePrefix(&argument, "--device=cuda:") ||
        !absl::SimpleAtoi(argument, &blockgemm::test::named_ordinal.emplace())) {
      std::cerr << "unknown argument " << argv[i] << "; the only one is --device=cuda:N\n";
      return 2;
    }
  }
  return RUN_ALL_TESTS();
}
