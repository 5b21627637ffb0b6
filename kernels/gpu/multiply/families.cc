#include "kernels/gpu/multiply/families.h"

namespace blockgemm::gpu {

// Each is defined in its folder's family.cc.
const Family& PortableFamily();
const Family& ShortKFamily();
const Family& WgmmaFamily();
const Family& ExpertsFamily();
const Family& ScaledFamily();
const Family& CublasLtFamily();

const std::vector<const Family*>& Families() {
  static const auto* const families =
      new std::vector<const Family*>{&PortableFamily(), &ShortKFamily(), &WgmmaFamily(),
                                     &ExpertsFamily(),  &ScaledFamily(), &CublasLtFamily()};
  return *families;
}

const std::vector<Variant>& Variants() {
  static const auto* const variants = [] {
    auto* all = new std::vector<Variant>;
    for (const Family* family : Families()) {
      for (Variant& variant : family->Variants()) {
        variant.family = family;
        all->push_back(std::move(variant));
      }
    }
    return all;
  }();
  return *variants;
}

bool Exists(const Device& device, const Variant& variant, Packing packing) {
  if (IsPlain(packing) && !device.has_cublaslt) return false;
  if (IsOnlyForHopper(packing) && device.architecture != kHopper) return false;
  return variant.family->Exists(device, variant, packing);
}

}  // namespace blockgemm::gpu
