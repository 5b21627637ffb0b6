#include "client/cpp/spread.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "base/errors.h"
#include "base/status.h"
#include "client/cpp/rpc.h"
#include "proto/wire/convert.h"

namespace blockgemm {
namespace {

using core::Piece;

// Calls `visit` on a weight's shape, codes or values, and the struct that has its global scales.
template <typename Request, typename Visit>
auto VisitWeight(Request& request, Visit visit) {
  if (auto* dense = std::get_if<DenseWeight>(&request.weight)) return visit(dense->values, *dense);
  auto& quantized = std::get<QuantizedTensor>(request.weight);
  return visit(quantized, quantized);
}

// Roughly: what the format's codes take.
int64_t DeviceBytes(const UploadRequest& request) {
  return VisitWeight(request, [](const auto& tensor, const auto& weight) {
    const bool is_dense = std::is_same_v<decltype(weight), const DenseWeight&>;
    if (!is_dense || tensor.shape.empty() || tensor.data.empty()) return std::ssize(tensor.data);
    uint64_t values = 1;
    for (const int64_t extent : tensor.shape) values *= extent;
    const bool nibbles = HasNibbles(InfoOf(weight.format).element);
    return static_cast<ptrdiff_t>(std::min<uint64_t>(values, tensor.data.size()) /
                                  (nibbles ? 2 : 1));
  });
}

void Append(GlobalScales& scales, const GlobalScales& more) {
  scales.values.insert(scales.values.end(), more.values.begin(), more.values.end());
}

WeightInfo JoinShards(const std::string& name, const std::vector<WeightInfo>& shards) {
  WeightInfo stack = shards.front();
  const bool shares_input_scale = std::ranges::all_of(shards, [&](const WeightInfo& each) {
    const GlobalScales& scale = each.activation.input_scale;
    return scale.values.size() <= 1 && scale == stack.activation.input_scale;
  });
  std::vector<core::Shard> versions = {{0, stack.shape.l, stack.version}};
  for (const WeightInfo& shard : absl::MakeSpan(shards).subspan(1)) {
    versions.push_back({stack.shape.l, shard.shape.l, shard.version});
    stack.shape.l += shard.shape.l;
    stack.device_bytes += shard.device_bytes;
    Append(stack.global_scale, shard.global_scale);
    if (!shares_input_scale) Append(stack.activation.input_scale, shard.activation.input_scale);
  }
  stack.name = name;
  stack.version = core::VersionOf(versions);
  return stack;
}

// The models that list a weight: one, unless servers differ.
absl::StatusOr<std::vector<ModelInfo>> OwnersOf(const Client& client, std::string_view name) {
  BLOCKGEMM_ASSIGN_OR_RETURN(std::vector<ModelInfo> models, client.ListModels());
  std::erase_if(models, [name](const ModelInfo& model) {
    return std::ranges::count(model.weights, name, &ModelWeight::name) == 0;
  });
  return models;
}

// False unless every server answers.
bool IsEmptyEverywhere(const Replicas& replicas, const std::string& model) {
  v1::GetModelRequest request;
  request.set_name(model);
  std::atomic<bool> is_empty = true;
  const auto ask = [&](core::Server& server) {
    const auto listed = replicas.Ask<v1::ModelInfo>(server, "GetModel", request);
    if (listed.ok() && listed->device_bytes() > 0) is_empty = false;
    return absl::IsNotFound(listed.status()) ? absl::OkStatus() : listed.status();
  };
  const auto outcomes = replicas.OnEvery(ask);
  return outcomes.ok() && replicas.Report(*outcomes).ok() && is_empty;
}

}  // namespace

absl::StatusOr<std::shared_ptr<core::Placement>> OpenPlacement(const Replicas& replicas,
                                                               std::string_view model) {
  std::shared_ptr<core::Placement> placement;
  BLOCKGEMM_RETURN_IF_ERROR(FromCore(
      core::Placement::Open(replicas.core(), std::string(model), replicas.patience(), placement)));
  return placement;
}

int64_t MatricesOf(const UploadRequest& request) {
  return VisitWeight(request, [](const auto& tensor, const auto& /*weight*/) {
    return tensor.shape.size() == 3 ? tensor.shape[0] : 1;
  });
}

GlobalScales PieceOf(GlobalScales scales, int64_t matrices, const Piece& piece) {
  if (scales.values.size() <= 1) return scales;
  const int64_t each = std::ssize(scales.values) / matrices;
  const auto first = scales.values.begin() + piece.first * each;
  return {{first, first + piece.count * each}, scales.kind};
}

absl::StatusOr<UploadRequest> PieceOf(UploadRequest request, const Piece& piece) {
  const int64_t matrices = MatricesOf(request);
  request.name = piece.name;
  if (piece.count == matrices) return request;

  // A server sees only its shard, which a wrong size might happen to fit.
  absl::Status status;
  const auto check = [&](bool fits, std::string_view field) {
    if (!fits) status.Update(Invalid("%s: does not fit a stack of %d matrices", field, matrices));
  };
  const auto cut_bytes = [&](Bytes& bytes, std::string_view field) {
    const int64_t each = std::ssize(bytes) / matrices;
    check(each * matrices == std::ssize(bytes), field);
    bytes = bytes.subspan(piece.first * each, piece.count * each);
  };
  const auto cut_scales = [&](GlobalScales& scales, size_t each, std::string_view field) {
    check(scales.values.size() <= 1 || scales.values.size() == each * matrices, field);
    scales = PieceOf(scales, matrices, piece);
  };
  VisitWeight(request, [&](auto& tensor, auto& weight) {
    tensor.shape[0] = piece.count;
    cut_bytes(tensor.data, "data");
    cut_scales(weight.global_scale, std::max<size_t>(weight.segment_rows.size(), 1),
               "global_scale");
  });
  if (auto* quantized = std::get_if<QuantizedTensor>(&request.weight)) {
    cut_bytes(quantized->scales, "scales");
  }
  cut_scales(request.activation.input_scale, 1, "input_scale");
  if (std::optional<Tensor>& bias = request.bias) {
    check(bias->shape.size() == 2 && bias->shape[0] == matrices, "bias");
    if (status.ok()) bias->shape[0] = piece.count;
    cut_bytes(bias->data, "bias");
  }
  BLOCKGEMM_RETURN_IF_ERROR(status);
  return request;
}

absl::StatusOr<WeightInfo> UploadPieces(const std::shared_ptr<Replicas>& replicas,
                                        core::Placement& placement, const UploadRequest& request) {
  const std::vector<Piece> pieces =
      placement.Place(request.name, MatricesOf(request), DeviceBytes(request));
  std::vector<UploadRequest> requests;
  for (const Piece& piece : pieces) {
    BLOCKGEMM_ASSIGN_OR_RETURN(requests.emplace_back(), PieceOf(request, piece));
  }
  absl::Mutex mutex;
  std::vector<WeightInfo> infos(pieces.size());
  const auto upload = [&](core::Server& server) -> absl::Status {
    for (size_t i = 0; i < pieces.size(); ++i) {
      if (std::ranges::count(pieces[i].servers, server.address()) == 0) continue;
      BLOCKGEMM_ASSIGN_OR_RETURN(const auto uploader, BeginUploadTo(replicas, server, requests[i]));
      BLOCKGEMM_ASSIGN_OR_RETURN(WeightInfo info, uploader->Finish());
      const absl::MutexLock lock(&mutex);
      infos[i] = std::move(info);
    }
    return absl::OkStatus();
  };
  BLOCKGEMM_ASSIGN_OR_RETURN(const auto outcomes, replicas->OnEvery(upload));
  BLOCKGEMM_RETURN_IF_ERROR(replicas->Report(outcomes));
  if (std::ranges::count(infos, "", &WeightInfo::name) > 0) {
    return absl::UnavailableError("the servers have changed since the update began");
  }
  return infos.size() == 1 ? infos.front() : JoinShards(request.name, infos);
}

bool IsSpread(const ModelInfo& model) {
  return std::ranges::any_of(model.weights, &ModelWeight::elsewhere);
}

ModelInfo JoinModel(const std::vector<ModelInfo>& accounts) {
  const ModelInfo& first = accounts.front();
  ModelInfo model = {first.name, first.version, first.fingerprint};
  std::set<std::string_view> present;
  for (const ModelInfo& account : accounts) {
    for (const ModelWeight& weight : account.weights) {
      if (weight.elsewhere || std::ranges::binary_search(account.missing, weight.name)) continue;
      present.insert(weight.name);
    }
    model.device_bytes += account.device_bytes;
    model.mapped_bytes += account.mapped_bytes;
    model.held.insert(model.held.end(), account.held.begin(), account.held.end());
  }
  core::Versions versions;
  std::set<std::string_view> missing;
  for (const ModelWeight& weight : first.weights) {
    versions[weight.name] = weight.version;
    if (!present.contains(weight.name)) missing.insert(core::StackOf(weight.name));
  }
  for (const auto& [name, version] : core::JoinShards(versions)) {
    model.weights.push_back({name, version});
  }
  for (const std::string_view name : missing) model.missing.emplace_back(name);
  return model;
}

std::vector<WeightInfo> JoinWeights(const std::vector<WeightInfo>& weights,
                                    const std::vector<ModelInfo>& models) {
  using Key = std::pair<std::string, std::string>;
  std::map<Key, WeightInfo> found;
  for (const WeightInfo& info : weights) found.try_emplace({info.name, info.version}, info);
  std::map<Key, WeightInfo> joined = found;
  for (const ModelInfo& model : models) {
    for (const ModelWeight& stack : model.weights) {
      const std::vector<core::Shard> listed = core::ShardsIn(stack.version);
      std::vector<WeightInfo> shards;
      for (const core::Shard& shard : listed) {
        const auto info = found.find({shard.NameIn(stack.name), shard.version});
        if (info != found.end()) shards.push_back(info->second);
      }
      if (listed.empty() || shards.size() < listed.size()) continue;
      for (const WeightInfo& shard : shards) joined.erase({shard.name, shard.version});
      joined[{stack.name, stack.version}] = JoinShards(stack.name, shards);
    }
  }
  std::vector<WeightInfo> list;
  for (auto& [key, info] : joined) list.push_back(std::move(info));
  return list;
}

absl::StatusOr<WeightInfo> UploadSpread(const Client& client, const UploadRequest& request) {
  BLOCKGEMM_ASSIGN_OR_RETURN(const std::vector<ModelInfo> owners, OwnersOf(client, request.name));
  BLOCKGEMM_ASSIGN_OR_RETURN(const auto update,
                             client.UpdateModel(owners.empty() ? request.name : owners[0].name));
  BLOCKGEMM_ASSIGN_OR_RETURN(WeightInfo info, update->Upload(request));
  BLOCKGEMM_RETURN_IF_ERROR(update->Commit({.keep_others = true}).status());
  return info;
}

absl::StatusOr<WeightInfo> GetSpread(const Client& client, std::string_view name) {
  BLOCKGEMM_ASSIGN_OR_RETURN(std::vector<WeightInfo> found, client.List(name));
  std::erase_if(found, [name](const WeightInfo& each) { return core::StackOf(each.name) != name; });
  const auto whole = std::ranges::count(found, name, &WeightInfo::name);
  if (whole == 1) return found.front();
  if (found.empty()) return absl::NotFoundError(absl::StrFormat("no weight is named \"%s\"", name));
  return absl::FailedPreconditionError(
      absl::StrFormat("the servers that answer have %s of \"%s\"; repeat the upload",
                      whole == 0 ? "only some shards" : "several versions", name));
}

absl::Status DeleteSpread(const Client& client, const Replicas& replicas, std::string_view name) {
  BLOCKGEMM_ASSIGN_OR_RETURN(const std::vector<ModelInfo> owners, OwnersOf(client, name));
  std::set<std::string> pieces = {std::string(name)};
  for (const ModelInfo& model : owners) {
    const auto listed = std::ranges::find(model.weights, name, &ModelWeight::name);
    for (const core::Shard& shard : core::ShardsIn(listed->version)) {
      pieces.insert(shard.NameIn(name));
    }
  }
  absl::Status status;
  bool deleted = false;
  for (const std::string& piece : pieces) {
    v1::DeleteWeightsRequest request;
    request.set_name(piece);
    status = replicas.DeleteOnEvery("DeleteWeights", request);
    if (!status.ok() && !absl::IsNotFound(status)) return status;
    deleted = deleted || status.ok();
  }
  // A server that had no share of a model still lists it after its last weight has gone.
  if (!owners.empty() && IsEmptyEverywhere(replicas, owners.front().name)) {
    status = client.DeleteModel(owners.front().name);
    if (!absl::IsNotFound(status)) return status;
  }
  return deleted ? absl::OkStatus() : status;
}

}  // namespace blockgemm
