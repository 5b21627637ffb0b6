#include "bench/ffn/trial.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "absl/time/clock.h"
#include "base/parallel.h"
#include "base/status.h"
#include "bench/gemm/normal.h"
#include "bench/gemm/target.h"
#include "kernels/gpu/ffn.h"
#include "kernels/gpu/host/transfer.h"
#include "kernels/tactics.h"
#include "kernels/weights/made_up.h"

namespace blockgemm::bench {
namespace {

using gpu::Check;

// From here on the card meets its power limit, and so rests before each measurement.
constexpr int64_t kManyTokens = 1024;
constexpr absl::Duration kRest = absl::Milliseconds(200);

template <typename Values>
absl::StatusOr<gpu::DeviceMemory> Upload(const Values& values) {
  const size_t bytes = values.size() * sizeof(values[0]);
  BLOCKGEMM_ASSIGN_OR_RETURN(gpu::DeviceMemory memory, gpu::AllocateOnDevice(bytes));
  BLOCKGEMM_RETURN_IF_ERROR(
      Check(cudaMemcpy(memory.get(), values.data(), bytes, cudaMemcpyHostToDevice), "upload"));
  BLOCKGEMM_RETURN_IF_ERROR(Check(cudaDeviceSynchronize(), "finish an upload"));
  return memory;
}

template <typename Expected>
double RowError(const uint16_t* row, int64_t n, Expected expected) {
  double squared_error = 0;
  double squared_norm = 0;
  for (int64_t i = 0; i < n; ++i) {
    const double value = expected(i);
    const double difference = DecodeBf16(row[i]) - value;
    squared_error += difference * difference;
    squared_norm += value * value;
  }
  return squared_error == 0 ? 0 : std::sqrt(squared_error / squared_norm);
}

}  // namespace

absl::StatusOr<Rig> Rig::Open(const gpu::Device& device, const Layer& layer, int replays) {
  Rig rig{.layer = layer, .replays = replays, .device = device};
  BLOCKGEMM_ASSIGN_OR_RETURN(rig.stream, gpu::CreateStream());
  const auto load = [&](const WeightSpec& spec) {
    return gpu::PackedWeight::Load(rig.device, MadeUpSource(spec), ThreadsOrCores(0),
                                   rig.stream.get());
  };
  Copy& first = rig.copies.emplace_back();
  BLOCKGEMM_ASSIGN_OR_RETURN(first.gate_up, load(layer.gate_up));
  BLOCKGEMM_ASSIGN_OR_RETURN(first.down, load(layer.down));
  return rig;
}

Trial::Trial(const Rig& rig, const Tokens& tokens)
    : rig_(rig),
      tokens_(tokens),
      touched_bytes_(tokens.touched * rig.layer.expert_bytes),
      copies_(ColdCopies(touched_bytes_ / 3)),
      workspace_bytes_(gpu::FfnWorkspaceBytes(rig.layer.gate_up.shape, rig.layer.down.shape,
                                              rig.layer.options, tokens.m)) {}

absl::StatusOr<Trial> Trial::Start(Rig& rig, const Tokens& tokens) {
  Trial trial(rig, tokens);
  while (std::ssize(rig.copies) < trial.copies_) {
    Rig::Copy copy;
    BLOCKGEMM_ASSIGN_OR_RETURN(copy.gate_up, rig.copies.front().gate_up->Clone(rig.stream.get()));
    BLOCKGEMM_ASSIGN_OR_RETURN(copy.down, rig.copies.front().down->Clone(rig.stream.get()));
    rig.copies.push_back(std::move(copy));
  }
  BLOCKGEMM_ASSIGN_OR_RETURN(trial.x_, Upload(tokens.x));
  BLOCKGEMM_ASSIGN_OR_RETURN(trial.expert_ids_, Upload(tokens.expert_ids));
  BLOCKGEMM_ASSIGN_OR_RETURN(trial.expert_weights_, Upload(tokens.expert_weights));
  BLOCKGEMM_ASSIGN_OR_RETURN(trial.y_, gpu::AllocateOnDevice(std::ssize(tokens.x) * 2));
  BLOCKGEMM_ASSIGN_OR_RETURN(trial.workspace_, gpu::AllocateOnDevice(trial.workspace_bytes_));
  const auto portable = [&](const Weight& weight) {
    const std::vector<Tactic> tactics = trial.TacticsOf(weight);
    return *std::ranges::find(tactics, "portable", &Tactic::family);
  };
  const Rig::Copy& first = rig.copies.front();
  BLOCKGEMM_RETURN_IF_ERROR(trial.Enqueue({portable(*first.gate_up), portable(*first.down)}, 0));
  BLOCKGEMM_ASSIGN_OR_RETURN(trial.yardstick_, trial.ReadY());
  return trial;
}

absl::StatusOr<double> Trial::CheckYardstick() const {
  BLOCKGEMM_ASSIGN_OR_RETURN(const std::vector<double> truth, LastRow(rig_.layer, tokens_));
  return RowError(&yardstick_[yardstick_.size() - truth.size()], std::ssize(truth),
                  [&](int64_t i) { return truth[i]; });
}

std::vector<Tactic> Trial::TacticsOf(const Weight& weight) const {
  return gpu::Tactics(rig_.device,
                      UnroutedFfnProblemOf(weight, tokens_.m, rig_.layer.options.top_k));
}

absl::Status Trial::Enqueue(const TacticPair& tactics, int64_t copy) const {
  const FfnRows rows{tokens_.m, x_.get(), reinterpret_cast<int32_t*>(expert_ids_.get()),
                     reinterpret_cast<float*>(expert_weights_.get()), y_.get()};
  return gpu::Ffn(rig_.device, {rig_.copies[copy].gate_up.get(), tactics.gate_up},
                  {rig_.copies[copy].down.get(), tactics.down}, rig_.layer.options, rows,
                  {workspace_.get(), workspace_bytes_, rig_.stream.get()});
}

absl::StatusOr<std::vector<uint16_t>> Trial::ReadY() const {
  std::vector<uint16_t> y(tokens_.x.size());
  BLOCKGEMM_RETURN_IF_ERROR(Check(cudaStreamSynchronize(rig_.stream.get()), "run a layer"));
  BLOCKGEMM_RETURN_IF_ERROR(
      Check(cudaMemcpy(y.data(), y_.get(), y.size() * 2, cudaMemcpyDeviceToHost), "read Y"));
  return y;
}

absl::StatusOr<absl::Duration> Trial::Time(absl::FunctionRef<absl::Status(int64_t)> enqueue) const {
  // Several short calls to a graph, or its own launch would be a large share of each.
  const int64_t least_calls = tokens_.m < kManyTokens ? 16 : 4;
  BLOCKGEMM_ASSIGN_OR_RETURN(
      const Rotation rotation,
      CaptureRotation(rig_.stream.get(), copies_ * CeilDiv(least_calls, copies_),
                      [&](int64_t call) { return enqueue(call % copies_); }));
  BLOCKGEMM_ASSIGN_OR_RETURN(const std::vector<absl::Duration> medians,
                             TimeInTurns(rig_.stream.get(), {&rotation, 1}, rig_.replays));
  return medians.front();
}

absl::StatusOr<Trial::Result> Trial::TimeLayer(const TacticPair& tactics) const {
  const auto poison = [&](const gpu::DeviceMemory& memory, int64_t bytes) {
    return Check(cudaMemsetAsync(memory.get(), kPoisonByte, bytes, rig_.stream.get()),
                 "poison memory");
  };
  BLOCKGEMM_RETURN_IF_ERROR(poison(y_, std::ssize(tokens_.x) * 2));
  BLOCKGEMM_RETURN_IF_ERROR(poison(workspace_, workspace_bytes_));
  if (tokens_.m >= kManyTokens) absl::SleepFor(kRest);
  Result result{};
  BLOCKGEMM_ASSIGN_OR_RETURN(result.time,
                             Time([&](int64_t copy) { return Enqueue(tactics, copy); }));
  BLOCKGEMM_ASSIGN_OR_RETURN(const std::vector<uint16_t> y, ReadY());
  const int64_t n = rig_.layer.down.shape.n;
  for (int64_t first = 0; first < std::ssize(y) && !std::isnan(result.error); first += n) {
    const double error =
        RowError(&y[first], n, [&](int64_t i) { return DecodeBf16(yardstick_[first + i]); });
    if (!(error <= result.error)) result.error = error;
  }
  return result;
}

absl::StatusOr<absl::Duration> Trial::TimeRead() const {
  const int64_t stride = CeilDiv<int64_t>(touched_bytes_, 256) * 256;
  BLOCKGEMM_ASSIGN_OR_RETURN(const auto bytes, gpu::AllocateOnDevice(copies_ * stride));
  absl::Duration least = absl::InfiniteDuration();
  const int multiprocessors = rig_.device.multiprocessors;
  for (const int blocks : {2 * multiprocessors, 4 * multiprocessors, 8 * multiprocessors,
                           std::numeric_limits<int>::max()}) {
    const auto enqueue = [&](int64_t copy) {
      return gpu::EnqueueRead(bytes.get() + copy * stride, touched_bytes_, blocks,
                              rig_.stream.get());
    };
    BLOCKGEMM_ASSIGN_OR_RETURN(const absl::Duration time, Time(enqueue));
    least = std::min(least, time);
  }
  return least;
}

}  // namespace blockgemm::bench
