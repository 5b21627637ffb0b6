// A back end that quantizes weights itself gives the host's bits, and so the same versions.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <cmath>
#include <vector>

#include "kernels/formats/names.h"
#include "tests/kernels/conformance/harness.h"
#include "tests/support/status.h"

namespace blockgemm::test {
namespace {

// Reads each slab a second time, without the back end's quantizer.
class CheckedSource final : public WeightSource {
 public:
  explicit CheckedSource(const WeightSource& source) : source_(source) {}

  const WeightSpec& spec() const override { return source_.spec(); }

  absl::Status Read(WeightSlab& slab) const override {
    WeightSlab own{.matrix = slab.matrix, .first_row = slab.first_row, .rows = slab.rows};
    absl::Status status = source_.Read(slab);
    EXPECT_EQ(status, source_.Read(own));
    if (status.ok() && (slab.codes != own.codes || slab.scales != own.scales)) ++differing;
    if (slab.quantizer != nullptr) ++offered;
    return status;
  }

  mutable std::atomic<int> differing = 0;
  mutable std::atomic<int> offered = 0;

 private:
  const WeightSource& source_;
};

absl::Status ExpectTheHostsBits(const WeightShape& shape, DType type,
                                const std::vector<float>& values) {
  const TestWeight weight{
      .options = {.shape = shape}, .dense_type = type, .data = Dense(type, values)};
  const auto dense = Must(weight.Source());
  const CheckedSource source(*dense);
  Backend& backend = *Backends().back();
  absl::Status status = backend.Load(source, 2).status();
  EXPECT_EQ(source.differing, 0) << NameOf(shape.format) << " " << ToString(shape.scale_groups)
                                 << " from " << NameOf(type) << ", k=" << shape.k;
  EXPECT_EQ(source.offered > 0, backend.device().id != "cpu");
  return status;
}

// Runs of zeros, of ties and of one sign, at magnitudes from `least` binades up.
std::vector<float> HardValues(const WeightShape& shape, int least, int most, Random& random) {
  std::vector<float> values(shape.l * shape.n * shape.k);
  float factor = 1;
  int kind = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    if (i % 96 == 0) {
      factor = random.PowerOfTwo(least, most);
      kind = random.Between(0, 5);
    }
    const float value =
        kind == 1 ? static_cast<float>(random.Between(-30, 30)) / 4 : random.Normal();
    values[i] = kind == 0 ? 0 * value : factor * (kind == 2 ? std::abs(value) : value);
  }
  return values;
}

std::vector<WeightShape> EveryKindAndGroup(int64_t n, int64_t k, int64_t l) {
  std::vector<WeightShape> shapes = EveryKind(n, k, l);
  for (const ScaleGroups& groups : kEveryScaleGroups) {
    shapes.push_back({Format::kInt4, Element::kUint4, l, n, k, groups});
  }
  return shapes;
}

TEST(Small, LoadingQuantizesToTheHostsBits) {
  Random random(70);
  for (const WeightShape& shape : EveryKindAndGroup(37, 299, 1)) {
    Must(ExpectTheHostsBits(shape, random.Pick(kDTypes), HardValues(shape, -6, 6, random)));
  }
}

TEST(Loading, StacksOfSeveralSlabsInEveryType) {
  Random random(71);
  for (const WeightShape& shape : EveryKind(131, 384, 2)) {
    for (const DType type : kDTypes) {
      Must(ExpectTheHostsBits(shape, type, HardValues(shape, -20, 8, random)));
    }
  }
}

TEST(Loading, RowsLongerThanABlockOfThreadsTakes) {
  Random random(73);
  const WeightShape int4 = {Format::kInt4, Element::kUint4, 1, 2, 33000, {ScaleGroups::kWholeRow}};
  for (const WeightShape& shape : {ShapeOf(Format::kFp8Channel, 2, 33000), int4}) {
    Must(ExpectTheHostsBits(shape, DType::kBf16, HardValues(shape, -2, 2, random)));
  }
}

TEST(Loading, SubnormalAndHugeValuesMeetTheSameFate) {
  Random random(72);
  for (const WeightShape& shape : EveryKindAndGroup(9, 200, 1)) {
    for (const int least : {-126, 110}) {
      std::vector<float> values = HardValues(shape, least, least + 12, random);
      for (size_t i = 0; i < values.size() / 2; ++i) values[i] *= 0x1p-12F;
      ExpectTheHostsBits(shape, DType::kF32, values).IgnoreError();
    }
  }
}

TEST(Loading, AValueThatIsNotFiniteIsNamed) {
  for (const WeightShape& shape : EveryKind(140, 130)) {
    std::vector<float> values(shape.n * shape.k, 1);
    values[133 * shape.k + 129] = NAN;
    EXPECT_THAT(ExpectTheHostsBits(shape, DType::kBf16, values),
                IsInvalid("row 133", "column 129"));
  }
}

}  // namespace
}  // namespace blockgemm::test
