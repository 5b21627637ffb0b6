#include "kernels/gpu/device.h"

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "kernels/gpu/compiled.h"
#include "kernels/gpu/load/params.h"
#include "kernels/gpu/moe/params.h"
#include "kernels/gpu/multiply/families.h"
#include "kernels/gpu/steps/entry_points.h"
#include "kernels/gpu/vendor/runtime.h"

namespace blockgemm::gpu {
namespace {

// The runtime loads a kernel when it is first asked about, which would otherwise stall a call.
absl::Status LoadKernel(const Device& device, const void* kernel) {
  cudaFuncAttributes attributes{};
  BLOCKGEMM_RETURN_IF_ERROR(Check(cudaFuncGetAttributes(&attributes, kernel), "load a kernel"));
  const int room = device.shared_bytes_per_block - static_cast<int>(attributes.sharedSizeBytes);
  return Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, room),
               "grant a kernel shared memory");
}

absl::Status LoadPreparingKernel(const Device& device, const void* kernel, OperandForm form) {
  BLOCKGEMM_RETURN_IF_ERROR(LoadKernel(device, kernel));
  if (form == OperandForm::kBf16Rows || form == OperandForm::kCodes) return absl::OkStatus();
  // A multiprocessor must drain before it can give more of its L1 to shared memory. With that
  // settled beforehand, wgmma blocks can start beside prepare's.
  return Check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                    cudaSharedmemCarveoutMaxShared),
               "configure a kernel");
}

absl::Status LoadKernels(const Device& device) {
  BLOCKGEMM_RETURN_IF_ERROR(LoadKernel(device, MeasureCallKernel()));
  for (const void* kernel : {QuantizeSlabKernel(), PackSlabKernel(), WeighKernel(),
                             CombineKernel(DType::kBf16), CombineKernel(DType::kF32)}) {
    BLOCKGEMM_RETURN_IF_ERROR(LoadKernel(device, kernel));
  }
  BLOCKGEMM_RETURN_IF_ERROR(
      LoadPreparingKernel(device, RearrangeKernel(), OperandForm::kE4M3Tiles));
  for (const auto kernel_for : {PrepareKernel, SortKernel, GateKernel}) {
    for (int index = 0; index < kOperandForms * kInputCases; ++index) {
      const auto form = static_cast<OperandForm>(index / kInputCases);
      if (!IsCompiled(form)) continue;
      const void* kernel = kernel_for(form, static_cast<InputCase>(index % kInputCases));
      BLOCKGEMM_RETURN_IF_ERROR(LoadPreparingKernel(device, kernel, form));
    }
  }
  for (int index = 0; index < kPackings; ++index) {
    const auto packing = static_cast<Packing>(index);
    for (const Variant& variant : Variants()) {
      if (!Exists(device, variant, packing)) continue;
      for (int input = 0; input < (variant.feed == Feed::kFused ? kInputCases : 1); ++input) {
        const void* kernel =
            variant.family->Kernel(variant, packing, static_cast<InputCase>(input));
        if (kernel != nullptr) BLOCKGEMM_RETURN_IF_ERROR(LoadKernel(device, kernel));
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Device> OpenDevice(int ordinal) {
  int count = 0;
  if (const absl::Status status = Check(cudaGetDeviceCount(&count), "look for GPUs");
      !status.ok()) {
    return absl::NotFoundError(
        absl::StrCat("there is no ", kVendor, ":", ordinal, "; ", status.message()));
  }
  if (ordinal < 0 || ordinal >= count) {
    return absl::NotFoundError(
        absl::StrCat("there is no ", kVendor, ":", ordinal, "; the number of GPUs is ", count));
  }
  BLOCKGEMM_RETURN_IF_ERROR(Check(cudaSetDevice(ordinal), "select the device"));
  BLOCKGEMM_ASSIGN_OR_RETURN(Device device, DescribeDevice(ordinal, MeasureCallKernel()));
  for (const Family* family : Families()) family->Open(device);
  BLOCKGEMM_RETURN_IF_ERROR(LoadKernels(device));
  return device;
}

}  // namespace blockgemm::gpu
