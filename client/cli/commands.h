// The subcommands, apart from their flags: CLI11 is slow to compile, so only main.cc sees it.
// Each writes its results to standard output, and progress to standard error.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "client/checkpoint/plan.h"
#include "client/cli/operands.h"
#include "client/cli/server_flags.h"
#include "client/cpp/client.h"

namespace blockgemm::cli {

absl::Status Info(const Client& client);
absl::Status List(const Client& client, const std::string& prefix);
absl::Status Delete(const Client& client, const std::vector<std::string>& names);
// With a name, only that model, and each of its weights.
absl::Status Models(const ServerFlags& flags, const std::string& name);
absl::Status DeleteModels(const Client& client, const std::vector<std::string>& names);

struct LoadFlags {
  ServerFlags server;
  std::string path;
  checkpoint::PlanOptions
      plan;  // Its activation, format, element and layout come from the two below.
  ActivationFlags activation;
  QuantizedFlags quantized;
  std::string model;  // Empty for weights that belong to none.
  bool dry_run = false;
  int jobs = 4;
  double retry_seconds = 30;
  // For a .npy file.
  std::string name;
  std::string bias_path;
  std::vector<int64_t> segment_rows;
};

absl::Status Load(const LoadFlags& flags);

struct GemmFlags {
  GemmRequest request;  // All but its tensors and its activation.
  std::string x_path;
  std::string output_path;
  std::string c_path;
  std::string bias_path;
  ActivationFlags activation;
  QuantizedFlags quantized;
  std::optional<double> timeout_seconds;
};

absl::Status Gemm(const Client& client, const GemmFlags& flags);

struct FfnFlags {
  FfnRequest request;  // All but X and the routing.
  std::string x_path;
  std::string output_path;
  std::string expert_ids_path;
  std::string expert_weights_path;
  std::optional<double> timeout_seconds;
};

absl::Status Ffn(const Client& client, const FfnFlags& flags);

struct ProblemFlags {
  std::string weight;  // Or the next four describe one.
  std::optional<Format> format;
  std::optional<Element> element;
  ScaleGroups scale_groups;
  std::vector<int64_t> shape;
  std::vector<int64_t> m = {1};
  ActivationFlags activation;
  Accumulation accumulation = Accumulation::kDefault;
};

absl::StatusOr<TacticQuery> QueryOf(const ProblemFlags& flags, int64_t m);
absl::Status Tactics(const Client& client, const ProblemFlags& flags);

struct TuneFlags {
  ProblemFlags problem;
  bool keep = false;
  std::string save_path;
};

absl::Status Tune(const Client& client, const TuneFlags& flags);

struct TopFlags {
  std::string prefix;
  double interval_seconds = 1;
  int lines = 20;
  bool total = false;
};

absl::Status Top(const Client& client, const TopFlags& flags);

}  // namespace blockgemm::cli
