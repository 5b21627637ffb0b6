// The promises that kernels/gpu/ffn.h makes to a program that links it.
#include "kernels/gpu/ffn.h"

#include <gmock/gmock.h>

#include <tuple>

#include "absl/strings/str_cat.h"
#include "kernels/formats/names.h"
#include "kernels/reference/ffn.h"
#include "kernels/tactics.h"
#include "tests/package/gpu_fixture.h"
#include "tests/package/guarded_buffer.h"
#include "tests/support/layers.h"

namespace blockgemm::test {
namespace {

constexpr int64_t kTokens = 11;
constexpr int64_t kN = 72;
constexpr FfnOptions kOptions{.top_k = 3, .y_type = DType::kF32};

class FfnLibraryTest : public GpuTest,
                       public ::testing::WithParamInterface<std::tuple<Format, int>> {
 protected:
  // A layer and room for one call on the device, with Y and the workspace all 0xFF.
  struct DeviceLayer {
    TestLayer host;
    std::unique_ptr<gpu::PackedWeight> gate_up;
    std::unique_ptr<gpu::PackedWeight> down;
    int64_t workspace_bytes =
        gpu::FfnWorkspaceBytes(gate_up->spec().shape, down->spec().shape, kOptions, kTokens);
    GuardedBuffer workspace{workspace_bytes};
    GuardedBuffer x{kTokens * gate_up->spec().shape.k * SizeOf(kOptions.x_type)};
    GuardedBuffer ids{kTokens * kOptions.top_k * 4};
    GuardedBuffer weights{kTokens * kOptions.top_k * 4};
    GuardedBuffer y{kTokens * kN * 4};

    FfnRows rows() const {
      return {kTokens, x.data(), static_cast<const int32_t*>(ids.data()),
              static_cast<const float*>(weights.data()), y.data()};
    }
  };

  DeviceLayer MakeLayer() {
    const auto [format, inner] = GetParam();
    const TestLayer layer =
        RandomLayer({.format = format, .experts = 5, .k = 264, .inner = inner, .n = kN}, random_);
    return {layer, Pack(layer.gate_up), Pack(layer.down)};
  }

  std::vector<Tactic> TacticsOf(const gpu::PackedWeight& weight) const {
    return gpu::Tactics(device_, FfnProblemOf(weight, kTokens * kOptions.top_k, kMaxMatrices));
  }

  // Writes a new call to the device, and returns what it should give.
  std::vector<reference::Expected> NextCall(const DeviceLayer& layer) {
    const FfnCall call = RandomFfnCall(layer.host, kTokens, kOptions, random_);
    layer.x.Write(call.x.data());
    layer.ids.Write(call.expert_ids.data());
    layer.weights.Write(call.expert_weights.data());
    layer.y.Fill(0xFF);
    return reference::Ffn(Must(reference::Matrices::Read(*Must(layer.host.gate_up.Source()))),
                          Must(reference::Matrices::Read(*Must(layer.host.down.Source()))),
                          kOptions, call.RowsOf(0, kTokens, nullptr));
  }

  absl::Status Enqueue(const DeviceLayer& layer, const Tactic& first, const Tactic& second) const {
    return gpu::Ffn(device_, {layer.gate_up.get(), first}, {layer.down.get(), second}, kOptions,
                    layer.rows(), {layer.workspace.data(), layer.workspace_bytes, stream_.get()});
  }

  static int64_t WrongElements(const DeviceLayer& layer, const Tactic& second,
                               const std::vector<reference::Expected>& expected) {
    const std::vector<float> y = layer.y.Read<float>(0, std::ssize(expected));
    int64_t wrong = 0;
    for (size_t i = 0; i < y.size(); ++i) {
      wrong += reference::Accepts(expected[i], second.accuracy, DType::kF32, y[i]) ? 0 : 1;
    }
    return wrong;
  }
};

TEST_P(FfnLibraryTest, StaysInsideADirtyWorkspaceOfItsStatedSize) {
  const DeviceLayer layer = MakeLayer();
  const std::vector<reference::Expected> expected = NextCall(layer);
  for (const Tactic& tactic : TacticsOf(*layer.gate_up)) {
    SCOPED_TRACE(tactic.name);
    const FfnStep gate_up{layer.gate_up.get(), tactic};
    const FfnStep down{layer.down.get(), tactic};
    const int64_t bytes = gpu::FfnStepsWorkspaceBytes(gate_up, down, kOptions, kTokens);
    EXPECT_LE(bytes, layer.workspace_bytes);
    const GuardedBuffer workspace(bytes);
    layer.y.Fill(0xFF);
    ASSERT_EQ(gpu::Ffn(device_, gate_up, down, kOptions, layer.rows(),
                       {workspace.data(), bytes, stream_.get()}),
              absl::OkStatus());
    EXPECT_EQ(WrongElements(layer, tactic, expected), 0);
    EXPECT_TRUE(workspace.GuardsIntact());
    EXPECT_TRUE(layer.y.GuardsIntact());
  }
}

TEST_P(FfnLibraryTest, ReplaysFromAGraphWithNewRouting) {
  const DeviceLayer layer = MakeLayer();
  const Tactic first = TacticsOf(*layer.gate_up).front();
  const Tactic second = TacticsOf(*layer.down).back();
  const Replay replay = Capture([&] { return Enqueue(layer, first, second); });
  for (int round = 0; round < 3; ++round) {
    const std::vector<reference::Expected> expected = NextCall(layer);
    ASSERT_EQ(cudaGraphLaunch(replay.get(), stream_.get()), cudaSuccess);
    EXPECT_EQ(WrongElements(layer, second, expected), 0) << "round " << round;
  }
}

TEST_P(FfnLibraryTest, RefusesABadCallAndWritesNothing) {
  const DeviceLayer layer = MakeLayer();
  NextCall(layer);
  const FfnStep gate_up{layer.gate_up.get(), TacticsOf(*layer.gate_up).front()};
  const FfnStep down{layer.down.get(), TacticsOf(*layer.down).front()};
  const auto run = [&](const FfnStep& second, const FfnOptions& options, int64_t spare_bytes) {
    return gpu::Ffn(device_, gate_up, second, options, layer.rows(),
                    {layer.workspace.data(), layer.workspace_bytes + spare_bytes, stream_.get()});
  };
  EXPECT_THAT(run(gate_up, kOptions, 0), IsInvalid("gate_up", "[5, 528, k]"));
  EXPECT_THAT(run(down, {.top_k = 0}, 0), IsInvalid("top_k", "5 experts"));
  EXPECT_THAT(run({down.weight, {.id = -1, .name = "guess"}}, kOptions, 0), IsInvalid("guess"));
  const int64_t needed = gpu::FfnStepsWorkspaceBytes(gate_up, down, kOptions, kTokens);
  EXPECT_THAT(run(down, kOptions, needed - 1 - layer.workspace_bytes), IsInvalid("workspace"));
  EXPECT_THAT(layer.y.Read<int32_t>(0, kTokens * kN), ::testing::Each(-1));
}

// The first inner size lets the products fuse, and the second does not.
INSTANTIATE_TEST_SUITE_P(Formats, FfnLibraryTest,
                         ::testing::Combine(::testing::ValuesIn(kFormats),
                                            ::testing::Values(128, 136)),
                         [](const auto& each) {
                           return absl::StrCat(std::string(NameOf(std::get<0>(each.param))), "_",
                                               std::get<1>(each.param));
                         });

}  // namespace
}  // namespace blockgemm::test
