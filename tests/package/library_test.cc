// The promises that kernels/gpu/gemm.h makes to a program that links it.
#include <gmock/gmock.h>

#include <numeric>

#include "absl/strings/str_cat.h"
#include "kernels/activation.h"
#include "kernels/formats/codec.h"
#include "kernels/formats/names.h"
#include "kernels/reference/reference.h"
#include "kernels/tactics.h"
#include "tests/package/gpu_fixture.h"
#include "tests/package/guarded_buffer.h"

namespace blockgemm::test {
namespace {

using ::testing::Each;

// Counts wrong elements, so that a broken tactic prints one line.
void ExpectProduct(const std::vector<reference::Expected>& expected, const Tactic& tactic,
                   const std::vector<uint32_t>& y) {
  int64_t wrong = 0;
  double error_squares = 0;
  double value_squares = 0;
  for (size_t i = 0; i < y.size(); ++i) {
    const float actual = FloatFromBits(y[i]);
    wrong += reference::Accepts(expected[i], tactic.accuracy, DType::kF32, actual) ? 0 : 1;
    error_squares += (actual - expected[i].value) * (actual - expected[i].value);
    value_squares += expected[i].value * expected[i].value;
  }
  EXPECT_EQ(wrong, 0);
  EXPECT_LE(std::sqrt(error_squares / value_squares), reference::FrobeniusLimit(tactic.accuracy));
}

class EveryTacticTest : public GpuTest, public ::testing::WithParamInterface<Format> {
 protected:
  // One call with all its operands on the device.
  struct DeviceCall {
    const gpu::PackedWeight& weight;
    const GemmOptions& options;
    const Tactic& tactic;
    const std::vector<uint16_t>& host_x;
    const std::vector<reference::Expected>& expected;
    const GuardedBuffer& x;
    const GuardedBuffer& y;
    const GuardedBuffer& workspace;
    int64_t m;
    const int32_t* group_rows;

    std::vector<uint32_t> ReadY() const { return y.Read<uint32_t>(0, std::ssize(expected)); }
  };

  absl::Status Enqueue(const DeviceCall& call) const {
    return gpu::Gemm(device_, call.weight, call.tactic, call.options,
                     {.m = call.m, .x = call.x.data(), .y = call.y.data()}, call.group_rows,
                     {call.workspace.data(), call.tactic.workspace_bytes, stream_.get()});
  }

  // Visits every tactic under the default Q and weight-only, with Y and the workspace all 0xFF.
  void ForEachTactic(const std::vector<int32_t>& counts, int64_t n, int64_t k,
                     absl::FunctionRef<void(const DeviceCall&)> visit) {
    const WeightShape shape = ShapeOf(GetParam(), n, k, std::ssize(counts));
    const TestWeight dense = RandomWeight(shape, Values::kNormal, random_);
    const auto weight = Pack(dense);
    const auto truth = Must(reference::Matrices::Read(*Must(dense.Source())));
    const int64_t m = std::reduce(counts.begin(), counts.end());
    const std::vector<uint16_t> host_x = NormalBf16(m * k);
    const GuardedBuffer x(host_x);
    const GuardedBuffer y(m * n * SizeOf(DType::kF32));
    const GuardedBuffer device_counts(counts);
    const bool stacked = shape.l > 1;

    for (const Recipe& recipe : {DefaultRecipe(shape.format), Recipe{}}) {
      const GemmOptions options{.activation = {.recipe = recipe}, .y_type = DType::kF32};
      const auto expected = reference::Product(truth, options, {.m = m, .x = host_x.data()},
                                               stacked ? counts : std::vector<int32_t>())
                                .All();
      const Problem problem =
          ProblemOf(*weight, recipe, m, shape.l - std::ranges::count(counts, 0));
      for (const Tactic& tactic : gpu::Tactics(device_, problem)) {
        SCOPED_TRACE(absl::StrCat(std::string(tactic.name), " with ", ToString(recipe), " on ", m,
                                  " x ", n, " x ", k));
        EXPECT_LE(tactic.workspace_bytes, gpu::MaxWorkspaceBytes(shape, m));
        const GuardedBuffer workspace(tactic.workspace_bytes);
        y.Fill(0xFF);
        visit({*weight, options, tactic, host_x, expected, x, y, workspace, m,
               stacked ? static_cast<const int32_t*>(device_counts.data()) : nullptr});
        if (HasFatalFailure()) return;
      }
    }
  }
};

TEST_P(EveryTacticTest, StaysInsideADirtyWorkspaceOfItsStatedSize) {
  const auto check = [&](const DeviceCall& call) {
    ASSERT_EQ(Enqueue(call), absl::OkStatus());
    ExpectProduct(call.expected, call.tactic, call.ReadY());
    EXPECT_TRUE(call.workspace.GuardsIntact());
    EXPECT_TRUE(call.y.GuardsIntact());
  };
  ForEachTactic({1}, 200, 329, check);
  ForEachTactic({131}, 130, 2100, check);
  ForEachTactic({9, 0, 17}, 72, 640, check);
}

TEST_P(EveryTacticTest, ReplaysFromAGraphOnNewActivations) {
  ForEachTactic({5}, 136, 2048, [&](const DeviceCall& call) {
    call.x.Fill(0);
    const Replay replay = Capture([&] { return Enqueue(call); });
    ASSERT_EQ(cudaGraphLaunch(replay.get(), stream_.get()), cudaSuccess);
    EXPECT_THAT(call.y.Read<float>(0, std::ssize(call.expected)), Each(0.0F));

    call.x.Write(call.host_x.data());
    ASSERT_EQ(cudaGraphLaunch(replay.get(), stream_.get()), cudaSuccess);
    const std::vector<uint32_t> replayed = call.ReadY();
    ExpectProduct(call.expected, call.tactic, replayed);

    call.y.Fill(0xFF);
    ASSERT_EQ(Enqueue(call), absl::OkStatus());
    EXPECT_TRUE(call.ReadY() == replayed);
  });
}

INSTANTIATE_TEST_SUITE_P(Formats, EveryTacticTest, ::testing::ValuesIn(kFormats),
                         [](const auto& format) { return std::string(NameOf(format.param)); });

using LargeLibraryTest = GpuTest;

TEST_F(LargeLibraryTest, ReachesOutputsPastTwoToThe31) {
  constexpr int64_t kM = 32769;
  constexpr int64_t kN = 65536;
  constexpr int64_t kK = 32;
  const auto weight = Pack(Ones(ShapeOf(Format::kMxfp4, kN, kK)));
  const GuardedBuffer x(std::vector(kM * kK, EncodeBf16(6.0F)));
  const GuardedBuffer y(kM * kN * SizeOf(DType::kBf16));
  const GemmOptions options{.activation = weight->spec().activation};

  int tested = 0;
  for (const Tactic& tactic :
       gpu::Tactics(device_, ProblemOf(*weight, options.activation.recipe, kM))) {
    if (tactic.workspace_bytes > device_.memory_bytes / 4) continue;
    SCOPED_TRACE(tactic.name);
    ++tested;
    const GuardedBuffer workspace(tactic.workspace_bytes);
    y.Fill(0xFF);
    ASSERT_EQ(gpu::Gemm(device_, *weight, tactic, options, {.m = kM, .x = x.data(), .y = y.data()},
                        nullptr, {workspace.data(), tactic.workspace_bytes, stream_.get()}),
              absl::OkStatus());
    for (const int64_t row : {int64_t{0}, kM / 2, kM - 2, kM - 1}) {
      EXPECT_THAT(y.Read<uint16_t>(row * kN, kN), Each(EncodeBf16(192.0F))) << "row " << row;
    }
    EXPECT_TRUE(y.GuardsIntact());
  }
  EXPECT_GT(tested, 0);
}

}  // namespace
}  // namespace blockgemm::test
