// A client with copies. tests/client/python/test_spread.py has the calls' cases and the faults.
#include <array>
#include <random>

#include "absl/strings/str_join.h"
#include "client/core/spread/shards.h"
#include "tests/server/test_server.h"

namespace blockgemm::test {
namespace {

using testing::ElementsAre;
using testing::Field;
using testing::FloatNear;
using testing::IsEmpty;
using testing::Pair;
using testing::Pointwise;

TEST(Shards, JoinInTheOrderOfTheirExperts) {
  const core::Versions joined =
      core::JoinShards({{"w/experts.0-1", "a"}, {"w/experts.10-10", "c"}, {"w/experts.2-9", "b"}});
  ASSERT_THAT(joined, ElementsAre(Pair("w", "2:a+8:b+1:c")));
  const std::vector<core::Shard> shards = core::ShardsIn(joined.at("w"));
  ASSERT_EQ(shards.size(), 3);
  EXPECT_EQ(shards[2].NameIn("w"), "w/experts.10-10");
  EXPECT_EQ(shards[2].version, "c");
}

TEST(Shards, NamesAndVersionsThatOnlyLookAlikeAreLeftAlone) {
  const core::Versions others = {
      {"gap/experts.1-2", "a"}, {"w/experts.0", "b"}, {"w/experts.0-1.up", "c"}};
  EXPECT_EQ(core::JoinShards(others), others);
  for (const char* version : {"", "12ab", "0:a", "2:", "2:a+b", "99999:a"}) {
    EXPECT_THAT(core::ShardsIn(version), IsEmpty()) << version;
  }
}

class ThreeServers : public testing::Test {
 protected:
  static constexpr int64_t kExperts = 5;
  static constexpr int64_t kWidth = 32;

  Client Connect(int copies) const {
    const auto append = [](std::string* out, const TestServer& host) {
      out->append(host.server->addresses().front());
    };
    return Must(Client::Connect(absl::StrJoin(hosts_, ",", append), {.copies = copies}));
  }

  Tensor Normal(const Dims& shape) {
    int64_t count = 1;
    for (const int64_t extent : shape) count *= extent;
    std::vector<float>& values = tensors_.emplace_back(count);
    for (float& value : values) value = std::normal_distribution<float>(0, 0.25F)(random_);
    return {DType::kF32, shape, BytesOf(values)};
  }

  UploadRequest Stack(const std::string& name, int64_t n) {
    return {.name = name,
            .weight = DenseWeight{Normal({kExperts, n, kWidth}), Format::kNvfp4},
            .bias = Normal({kExperts, n}),
            .activation = {.input_scale = {{0.01F, 0.02F, 0.03F, 0.04F, 0.05F}}}};
  }

  std::vector<float> Answer(const Client& client) const {
    const FfnResult result = Must(client.Ffn(call_));
    EXPECT_EQ(result.y.shape, Dims({3, kWidth}));
    const auto* y = reinterpret_cast<const float*>(result.y.data.data());
    return {y, y + 3 * kWidth};
  }

  std::array<TestServer, 3> hosts_;
  const Client client_ = Connect(2);
  std::mt19937 random_;
  std::deque<std::vector<float>> tensors_;
  const std::array<UploadRequest, 2> stacks_ = {Stack("gate_up", 2 * kWidth),
                                                Stack("down", kWidth)};
  FfnRequest call_ = {.gate_up_weight = "gate_up",
                      .down_weight = "down",
                      .x = Normal({3, kWidth}),
                      .routing = Routing{2, {0, 4, 2, -1, 3, 1}, {1, 2, 3, 4, 5, 6}}};
};

TEST_F(ThreeServers, AStackIsOneWeightThatAnswersAsOnOneServer) {
  const TestServer alone;
  for (const UploadRequest& stack : stacks_) {
    const WeightInfo whole = Must(alone.client.Upload(stack));
    const WeightInfo joined = Must(client_.Upload(stack));
    EXPECT_EQ(joined.shape, whole.shape);
    EXPECT_EQ(joined.global_scale, whole.global_scale);
    EXPECT_EQ(joined.activation, whole.activation);
    EXPECT_EQ(Must(client_.Get(stack.name)).version, joined.version);
  }
  EXPECT_THAT(Answer(client_), Pointwise(FloatNear(1e-5F), Answer(alone.client)));
  for (const TestServer& host : hosts_) EXPECT_EQ(Must(host.client.List()).size(), 4);

  Must(client_.Delete("gate_up"));
  EXPECT_THAT(Must(client_.List()), ElementsAre(Field(&WeightInfo::name, "down")));
  EXPECT_THAT(client_.Delete("gate_up"), IsError(StatusCode::kNotFound));
}

TEST_F(ThreeServers, ADeleteThatMissesAServerSparesTheOtherWeights) {
  const Client client = Connect(1);
  const auto update = Must(client.UpdateModel("m"));
  for (const UploadRequest& stack : stacks_) Must(update->Upload(stack));
  Must(update->Commit());
  hosts_[2].server.reset();
  EXPECT_THAT(client.Delete("down"), IsError(StatusCode::kUnavailable));
  EXPECT_EQ(Must(hosts_[0].client.List("gate_up")).size(), 1);
}

TEST_F(ThreeServers, KeepOthersKeepsWhatWasCommittedMeanwhile) {
  std::array<std::unique_ptr<ModelUpdate>, 2> updates;
  for (size_t i = 0; i < updates.size(); ++i) {
    updates[i] = Must(client_.UpdateModel("m"));
    Must(updates[i]->Upload(stacks_[i]));
  }
  for (const auto& update : updates) Must(update->Commit({.keep_others = true}));
  EXPECT_EQ(Must(client_.HoldModel("m"))->weights.size(), 2);
}

TEST_F(ThreeServers, AHolderKeepsItsVersionOfEveryShard) {
  const auto update = Must(client_.UpdateModel("m"));
  for (const UploadRequest& stack : stacks_) Must(update->Upload(stack));
  const ModelInfo model = Must(update->Commit());
  const auto held = Must(client_.HoldModel("m"));
  EXPECT_EQ(held->model.version, model.version);
  ASSERT_THAT(held->weights,
              ElementsAre(Field(&WeightInfo::name, "down"), Field(&WeightInfo::name, "gate_up")));
  const std::vector<float> before = Answer(client_);

  Must(client_.Upload(Stack("down", kWidth)));
  EXPECT_NE(Must(client_.GetModel("m")).version, model.version);
  EXPECT_NE(Answer(client_), before);
  call_.down_version = held->weights[0].version;
  call_.gate_up_version = held->weights[1].version;
  EXPECT_EQ(Answer(Connect(2)), before);

  EXPECT_THAT(Connect(0).HoldModel("m").status(), IsError(StatusCode::kFailedPrecondition));
  Must(client_.Delete("down"));
  EXPECT_THAT(Must(client_.GetModel("m")).missing, ElementsAre("down"));
  EXPECT_THAT(client_.HoldModel("m").status(), IsError(StatusCode::kFailedPrecondition));
}

TEST_F(ThreeServers, ASizeThatWouldFitOnlyAShardIsRefused) {
  UploadRequest request = stacks_[1];
  request.activation.input_scale.values.resize(2);
  EXPECT_THAT(client_.Upload(request).status(), IsError(StatusCode::kInvalidArgument));
  EXPECT_THAT(Must(client_.ListModels()), IsEmpty());
}

}  // namespace
}  // namespace blockgemm::test
