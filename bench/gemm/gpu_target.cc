// The GPU library, on operands that are already on the device.
#include <algorithm>
#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/parallel.h"
#include "base/status.h"
#include "bench/gemm/baselines.h"
#include "bench/gemm/graphs.h"
#include "bench/gemm/growing_buffer.h"
#include "bench/gemm/target.h"
#include "kernels/gpu/gemm.h"
#include "kernels/gpu/host/transfer.h"
#include "kernels/source.h"

namespace blockgemm::bench {
namespace {

using gpu::Check;

constexpr int64_t kPowerLimitedRows = 1024;
constexpr int64_t kMaxCopies = 8192;

// Rotations to time in turns, each with the figure of Times that it competes for.
struct Contest {
  void Add(Rotation rotation, std::optional<absl::Duration>* figure) {
    rotations.push_back(std::move(rotation));
    figures.push_back(figure);
  }

  std::vector<Rotation> rotations;
  std::vector<std::optional<absl::Duration>*> figures;
};

class GpuTarget final : public Target {
 public:
  GpuTarget(gpu::Device device, gpu::Stream stream, const Method& method)
      : device_(std::move(device)), stream_(std::move(stream)), method_(method) {}

  std::string model() const override { return device_.model; }

  absl::StatusOr<const Weight*> Load(const WeightSource& source) override {
    copies_.clear();
    const int64_t bytes = gpu::PackedWeight::Bytes(source.spec());
    if (ColdCopies(bytes) > kMaxCopies) {
      return absl::InvalidArgumentError(absl::StrCat(
          "a weight of ", bytes, " bytes cannot be kept cold with ", kMaxCopies, " copies"));
    }
    BLOCKGEMM_ASSIGN_OR_RETURN(
        auto first, gpu::PackedWeight::Load(device_, source, ThreadsOrCores(0), stream_.get()));
    copies_.push_back(std::move(first));
    while (std::ssize(copies_) < ColdCopies(bytes)) {
      BLOCKGEMM_ASSIGN_OR_RETURN(auto copy, copies_.front()->Clone(stream_.get()));
      copies_.push_back(std::move(copy));
    }
    return copies_.front().get();
  }

  std::vector<Tactic> Tactics(const Problem& problem) const override {
    return gpu::Tactics(device_, problem);
  }

  absl::StatusOr<Times> Measure(const Call& call, const Tactic& tactic, bool baselines,
                                absl::Span<uint16_t> y) override {
    absl::StatusOr<Times> times = Run(call, tactic, baselines, y);
    // A launch that was refused leaves the device fit for the next measurement.
    if (absl::IsUnavailable(times.status()) && cudaDeviceSynchronize() == cudaSuccess) {
      return absl::InternalError(times.status().message());
    }
    return times;
  }

 private:
  absl::StatusOr<Times> Run(const Call& call, const Tactic& tactic, bool baselines,
                            absl::Span<uint16_t> y) {
    const int64_t y_bytes = std::ssize(y) * SizeOf(DType::kBf16);
    BLOCKGEMM_RETURN_IF_ERROR(Upload(absl::MakeConstSpan(call.group_rows), group_rows_));
    BLOCKGEMM_RETURN_IF_ERROR(Upload(call.x, x_));
    BLOCKGEMM_RETURN_IF_ERROR(Poison(y_bytes, y_));
    BLOCKGEMM_RETURN_IF_ERROR(Poison(tactic.workspace_bytes, workspace_));

    Times times;
    Contest contest;
    BLOCKGEMM_ASSIGN_OR_RETURN(Rotation rotation, CaptureOurs(call, tactic));
    contest.Add(std::move(rotation), &times.ours);
    BLOCKGEMM_RETURN_IF_ERROR(baselines ? AddBaselines(call.problem, times, contest)
                                        : AddEviction(contest));

    if (call.problem.m >= kPowerLimitedRows)
      absl::SleepFor(last_busy_ + method_.pause - absl::Now());
    BLOCKGEMM_ASSIGN_OR_RETURN(const std::vector<absl::Duration> medians,
                               TimeInTurns(stream_.get(), contest.rotations, method_.replays));
    last_busy_ = absl::Now();
    for (size_t i = 0; i < contest.figures.size(); ++i) {
      std::optional<absl::Duration>& figure = *contest.figures[i];
      figure = std::min(medians[i], figure.value_or(absl::InfiniteDuration()));
    }

    BLOCKGEMM_RETURN_IF_ERROR(
        Check(cudaMemcpy(y.data(), y_.data(), y_bytes, cudaMemcpyDeviceToHost), "read Y"));
    return times;
  }

  template <typename T>
  absl::Status Upload(absl::Span<const T> values, GrowingBuffer& buffer) {
    const int64_t bytes = values.size() * sizeof(T);
    BLOCKGEMM_RETURN_IF_ERROR(buffer.Reserve(bytes));
    return Check(
        cudaMemcpyAsync(buffer.data(), values.data(), bytes, cudaMemcpyHostToDevice, stream_.get()),
        "upload an operand");
  }

  absl::Status Poison(int64_t bytes, GrowingBuffer& buffer) {
    if (bytes == 0) return absl::OkStatus();
    BLOCKGEMM_RETURN_IF_ERROR(buffer.Reserve(bytes));
    return Check(cudaMemsetAsync(buffer.data(), kPoisonByte, bytes, stream_.get()),
                 "poison a buffer");
  }

  absl::StatusOr<Rotation> CaptureOurs(const Call& call, const Tactic& tactic) {
    const Rows rows{.m = call.problem.m, .x = x_.data(), .y = y_.data()};
    const auto* group_rows = call.uneven ? reinterpret_cast<int32_t*>(group_rows_.data()) : nullptr;
    const gpu::LaunchContext context{workspace_.data(), tactic.workspace_bytes, stream_.get()};
    return CaptureRotation(stream_.get(), std::ssize(copies_), [&](int64_t copy) {
      return gpu::Gemm(device_, *copies_[copy], tactic, call.options, rows, group_rows, context);
    });
  }

  // Our kernels mark weights to be evicted first, so a rotation alone never clears L2. In place of
  // the baselines, a read that has no figure does it.
  absl::Status AddEviction(Contest& contest) {
    BLOCKGEMM_RETURN_IF_ERROR(eviction_.Reserve(kColdBytes));
    const auto read = [&](int64_t /*copy*/) {
      return gpu::EnqueueRead(eviction_.data(), kColdBytes, 8 * device_.multiprocessors,
                              stream_.get());
    };
    BLOCKGEMM_ASSIGN_OR_RETURN(Rotation rotation, CaptureRotation(stream_.get(), 1, read));
    contest.rotations.push_back(std::move(rotation));
    return absl::OkStatus();
  }

  // The matrices of a stack that receive rows count as one tall matrix, with their mean rows.
  absl::Status AddBaselines(const Problem& problem, Times& times, Contest& contest) {
    if (baselines_ == nullptr) {
      BLOCKGEMM_ASSIGN_OR_RETURN(baselines_, Baselines::Open(stream_.get()));
    }
    WeightShape used = problem.shape;
    used.l = problem.groups;
    BLOCKGEMM_RETURN_IF_ERROR(
        baselines_->Reserve(CeilDiv(problem.m, used.l), used.l * used.n, used.k));
    for (const auto& [type, figure] :
         {std::pair(DenseType::kBf16, &times.bf16), std::pair(DenseType::kE4M3, &times.fp8)}) {
      BLOCKGEMM_ASSIGN_OR_RETURN(std::optional<Rotation> product, baselines_->Product(type));
      if (product.has_value()) contest.Add(*std::move(product), figure);
    }
    BLOCKGEMM_ASSIGN_OR_RETURN(const QuantizedSizes sizes, QuantizedBytes(used));
    for (const int max_blocks : {2 * device_.multiprocessors, 4 * device_.multiprocessors,
                                 8 * device_.multiprocessors, std::numeric_limits<int>::max()}) {
      BLOCKGEMM_ASSIGN_OR_RETURN(
          Rotation read, baselines_->Read(sizes.data_bytes + sizes.scale_bytes, max_blocks));
      contest.Add(std::move(read), &times.read);
    }
    return absl::OkStatus();
  }

  gpu::Device device_;
  gpu::Stream stream_;
  Method method_;
  std::vector<std::unique_ptr<gpu::PackedWeight>> copies_;
  GrowingBuffer x_;
  GrowingBuffer y_;
  GrowingBuffer group_rows_;
  GrowingBuffer workspace_;
  GrowingBuffer eviction_;
  std::unique_ptr<Baselines> baselines_;
  absl::Time last_busy_ = absl::InfinitePast();
};

}  // namespace

absl::StatusOr<std::unique_ptr<Target>> OpenGpuTarget(int ordinal, const Method& method) {
  BLOCKGEMM_ASSIGN_OR_RETURN(gpu::Device device, gpu::OpenDevice(ordinal));
  BLOCKGEMM_ASSIGN_OR_RETURN(gpu::Stream stream, gpu::CreateStream());
  return std::make_unique<GpuTarget>(std::move(device), std::move(stream), method);
}

}  // namespace blockgemm::bench
