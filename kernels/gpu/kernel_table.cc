#include "kernels/gpu/kernel_table.h"

#include <array>
#include <utility>

#include "kernels/gpu/entry_points.h"

namespace blockgemm::gpu {
namespace {

template <Packing kPacking>
const void* KernelOf(const Variant& variant, InputCase input_case) {
#ifdef BLOCKGEMM_WGMMA
  if (variant.family == Family::kShortRows)
    return ShortRowsKernel<kPacking>(variant.tile, input_case);
  if constexpr (HasE4M3Decoder(kPacking)) {
    if (variant.unit == Unit::kE4M3)
      return WgmmaKernel<kPacking, Unit::kE4M3>(variant.tile, input_case);
  }
  if (variant.family == Family::kWgmma)
    return WgmmaKernel<kPacking, Unit::kBf16>(variant.tile, input_case);
#endif
  return PortableKernel<kPacking>(variant.tile, input_case);
}

template <size_t... kIndex>
constexpr auto LookUps(std::index_sequence<kIndex...> /*unused*/) {
  return std::array{KernelOf<static_cast<Packing>(kIndex)>...};
}

}  // namespace

const void* MultiplyKernel(const Variant& variant, Packing packing, InputCase input_case) {
  constexpr auto kLookUps = LookUps(std::make_index_sequence<kPackings>());
  return kLookUps[static_cast<size_t>(packing)](variant, input_case);
}

}  // namespace blockgemm::gpu
