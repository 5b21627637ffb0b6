#include "kernels/backend.h"

#include <charconv>
#include <optional>

#include "kernels/cpu/backend.h"
#include "kernels/errors.h"

#ifdef BLOCKGEMM_CUDA
#include "kernels/gpu/backend.h"
#endif

namespace blockgemm {
namespace {

// N, if `device` is `prefix` followed by N.
std::optional<int> OrdinalAfter(std::string_view prefix, std::string_view device) {
  if (!device.starts_with(prefix)) return std::nullopt;
  const char* end = device.data() + device.size();
  int ordinal = 0;
  const auto [stop, error] = std::from_chars(device.data() + prefix.size(), end, ordinal);
  if (error != std::errc{} || stop != end || ordinal < 0) return std::nullopt;
  return ordinal;
}

absl::StatusOr<std::unique_ptr<Backend>> OpenCuda(int ordinal) {
#ifdef BLOCKGEMM_CUDA
  return gpu::OpenGpuBackend(ordinal);
#else
  return absl::NotFoundError(
      absl::StrFormat("device cuda:%d: this build has no CUDA back end", ordinal));
#endif
}

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> OpenBackend(std::string_view device,
                                                     const BackendOptions& options) {
  if (device == "auto") {
    // A GPU that is there and should work, but does not, is reported and not papered over.
    absl::StatusOr<std::unique_ptr<Backend>> gpu = OpenCuda(0);
    if (!absl::IsNotFound(gpu.status()) && !absl::IsFailedPrecondition(gpu.status())) return gpu;
  }
  if (device == "auto" || device == "cpu") return cpu::MakeBackend(options.cpu_threads);
  if (const std::optional<int> ordinal = OrdinalAfter("cuda:", device)) return OpenCuda(*ordinal);
  if (OrdinalAfter("hip:", device)) {
    return absl::UnimplementedError(absl::StrFormat("device %s: there is no HIP back end", device));
  }
  return Invalid("device: \"%.64s\" is not auto, cpu, cuda:N or hip:N", device);
}

}  // namespace blockgemm
