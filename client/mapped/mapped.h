// Maps a server's weights into this process, and launches the kernels in the caller's own stream.
// The server runs with --share-weights, on the same device.
//
//   auto ticket = client.OpenMapping();
//   auto mapper = blockgemm::Mapper::Open(ticket->socket, ticket->ticket, "cuda:0");
//   auto gemm = blockgemm::MappedGemm::Create(*mapper->Map("w"), {});
//   gemm->Enqueue({.m = m, .x = x, .y = y}, {workspace, *gemm->WorkspaceBytes(m), stream});
//
// A call gives the bits that the server would. It neither allocates nor synchronizes, so a graph
// can capture it; on the CPU it has finished when it returns. Operands are row-major, on the device
// and aligned to their type. All classes are thread-safe and cheap to copy, and none outlasts a
// fork.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "kernels/activation.h"
#include "kernels/call.h"
#include "kernels/ffn.h"
#include "kernels/stream.h"
#include "kernels/weight.h"

namespace blockgemm {

namespace mapping {
struct Lease;
class Session;
}  // namespace mapping

// One version of a weight. It outlasts its deletion, its replacement and the server's death.
// Destroying the last copy waits for the device, so do that outside a capture, and after the last
// replay of any graph that holds a call on it. Calls hold copies.
class MappedWeight {
 public:
  const WeightSpec& spec() const;
  const std::string& version() const;

  // Whether it comes from Mapper::MapSuccessor, and awaits TakeOver.
  bool awaits_takeover() const;
  // Waits for the device, and then takes the addresses of its predecessor. Graphs that were
  // captured with that one compute with this one from now on, and calls on that one fail. No other
  // thread may be using either.
  absl::Status TakeOver() const;

 private:
  friend class Mapper;
  friend class MappedGemm;
  friend class MappedFfn;
  explicit MappedWeight(std::shared_ptr<mapping::Lease> lease) : lease_(std::move(lease)) {}

  std::shared_ptr<mapping::Lease> lease_;
};

class Mapper {
 public:
  // Takes what Client::OpenMapping returned. `device` is "cpu", "cuda:N" or "hip:N", as this
  // process counts. FAILED_PRECONDITION if the server is on another host or device, or has other
  // kernels.
  static absl::StatusOr<Mapper> Open(std::string_view socket, std::string_view ticket,
                                     std::string_view device, int cpu_threads = 0);

  // An empty `version` accepts any. Its calls use the tactics that the server has tuned by now.
  // UNAVAILABLE once the server has gone; a new server needs a new Mapper.
  absl::StatusOr<MappedWeight> Map(std::string_view name, std::string_view version = {}) const;
  // Maps another version of the weight that `old` is one of. If graphs of `old` could run it, it is
  // of no use until its TakeOver; until then `old` is unharmed.
  absl::StatusOr<MappedWeight> MapSuccessor(const MappedWeight& old,
                                            std::string_view version) const;

 private:
  explicit Mapper(std::shared_ptr<mapping::Session> session) : session_(std::move(session)) {}

  std::shared_ptr<mapping::Session> session_;
};

// A product with its options checked, for any number of rows.
class MappedGemm {
 public:
  // As in GemmRequest.
  struct Settings {
    DType x_type = DType::kBf16;
    DType y_type = DType::kBf16;
    std::optional<DType> c_type;  // If the calls have a C.
    // X holds codes of activation.format and .element, and .input_scale is its global scale.
    bool x_quantized = false;
    ActivationRequest activation;
    float alpha = 1.0F;
    std::optional<float> beta;
    Accumulation accumulation = Accumulation::kDefault;
    std::string tactic;
  };

  struct Operands {
    int64_t m = 0;
    const void* x = nullptr;
    const void* x_scales = nullptr;
    const void* c = nullptr;
    const float* bias = nullptr;  // [l, n], in place of the weight's.
    // For a stack: l counts that add up to m. A GPU trusts them.
    const int32_t* group_rows = nullptr;
    void* y = nullptr;
  };

  static absl::StatusOr<MappedGemm> Create(MappedWeight weight, const Settings& settings);

  // Of one row of X and of its scales.
  int64_t XRowBytes() const;
  int64_t XScaleRowBytes() const;

  absl::StatusOr<int64_t> WorkspaceBytes(int64_t m) const;
  absl::Status Enqueue(const Operands& operands, const StreamContext& context) const;

 private:
  explicit MappedGemm(MappedWeight weight) : weight_(std::move(weight)) {}
  absl::StatusOr<Tactic> TacticFor(int64_t m) const;

  MappedWeight weight_;
  GemmOptions options_;
  Accumulation accumulation_ = Accumulation::kDefault;
  std::string tactic_;
};

// A feed-forward layer likewise. The host never sees the routing, so an id that is neither -1 nor
// an expert's is not refused: its token gets a row of NaN.
class MappedFfn {
 public:
  static absl::StatusOr<MappedFfn> Create(MappedWeight gate_up, MappedWeight down,
                                          const FfnOptions& options,
                                          Accumulation accumulation = Accumulation::kDefault);

  // For exactly `m` tokens. Fewer may take other kernels, which need more.
  absl::StatusOr<int64_t> WorkspaceBytes(int64_t m) const;
  absl::Status Enqueue(const FfnRows& rows, const StreamContext& context) const;

 private:
  MappedFfn(MappedWeight gate_up, MappedWeight down)
      : gate_up_(std::move(gate_up)), down_(std::move(down)) {}
  struct Plan;
  absl::StatusOr<Plan> PlanFor(int64_t m) const;

  MappedWeight gate_up_;
  MappedWeight down_;
  FfnOptions options_;
  Accumulation accumulation_ = Accumulation::kDefault;
};

}  // namespace blockgemm
