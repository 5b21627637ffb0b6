// Makes one server's weights a model, in steps, so that several servers can take the last
// together.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "client/cli/load/transfer.h"
#include "client/cpp/client.h"

namespace blockgemm::cli {

class ModelLoad {
 public:
  enum class State : uint8_t { kUnchanged, kCommitting, kReplacingSingly, kDone };

  ModelLoad(Client client, Transfer& transfer, std::string model)
      : client_(std::move(client)), transfer_(transfer), model_(std::move(model)) {}

  // Changes nothing that a caller can see. It also succeeds if the weights will have to be
  // replaced one by one, and `why_singly` then says why.
  absl::Status Stage();
  const std::string& why_singly() const { return why_singly_; }
  // Does so, in that case.
  absl::Status ReplaceIfUnstaged();
  // `weights` are the whole model's. Those that this server was not sent are elsewhere.
  absl::Status Commit(const std::vector<ModelWeight>& weights, const std::string& fingerprint);

  // Any thread may ask.
  State state() const { return state_; }
  // As `Stage` found it.
  const ModelInfo& previous() const { return previous_; }
  // Empty on a server from before models.
  const std::string& version() const { return version_; }

 private:
  absl::Status Begin();
  absl::Status StageOnce();
  // Whether replacing the weights one by one might fit, where both versions did not.
  absl::StatusOr<bool> FitsSingly(const absl::Status& refusal) const;
  absl::Status CommitOnce(const std::vector<ModelWeight>& weights, const std::string& fingerprint);

  const Client client_;
  Transfer& transfer_;
  const std::string model_;
  std::unique_ptr<ModelUpdate> update_;
  ModelInfo previous_;               // Empty if there is none.
  std::vector<ModelWeight> served_;  // Those of its weights that are in place.
  bool has_models_ = true;
  std::string why_singly_;
  std::string version_;
  std::atomic<State> state_ = State::kUnchanged;
};

}  // namespace blockgemm::cli
