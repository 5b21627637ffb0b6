#include "kernels/gpu/layout/pack.h"

#include "kernels/gpu/compiled.h"

namespace blockgemm::gpu {
namespace {

// With room for either layout, so that a weight's size does not depend on the GPU.
int64_t PaddedRows(const WeightShape& shape) {
  const int64_t unit = MayLiePlain(shape) ? kPlainRows : kBlockRows;
  return CeilDiv(shape.n, unit) * unit;
}

int64_t BlockRowBytes(const WeightShape& shape) {
  return CeilDiv<int64_t>(shape.k, kTileK) * LayoutOf(shape).bytes();
}

}  // namespace

BlockLayout LayoutOf(const WeightShape& shape) {
  const FormatInfo info = InfoOf(shape);
  return LayoutOf(PackingOf(info), info.block_k == 0 ? 1 : kTileK / info.block_k);
}

bool MayLiePlain(const WeightShape& shape) {
  const bool per_tensor = shape.format == Format::kFp8Tensor && shape.element == Element::kE4M3;
  return kHasCublasLt && shape.l == 1 &&
         (shape.format == Format::kNvfp4 || shape.format == Format::kMxfp8 || per_tensor);
}

Packing PackingOn(const Device& device, const WeightShape& shape) {
  if (!device.has_cublaslt || !MayLiePlain(shape)) return PackingOf(InfoOf(shape));
  if (shape.format == Format::kNvfp4) return Packing::kPlainNvfp4;
  return shape.format == Format::kMxfp8 ? Packing::kPlainMxfp8 : Packing::kPlainFp8;
}

Packing PackingOn(const Device& device, const WeightSpec& spec) {
  const Packing packing = PackingOn(device, spec.shape);
  if (!kHasWgmma || device.architecture != kHopper) return packing;
  if (packing == Packing::kNvfp4) return Packing::kSpreadNvfp4;
  if (packing != Packing::kMxfp4) return packing;
  return spec.activation.recipe.quantizes ? Packing::kLiftedMxfp4 : Packing::kSpreadMxfp4;
}

PackedOffsets::PackedOffsets(const WeightSpec& spec)
    : block_row_bytes(BlockRowBytes(spec.shape)),
      matrix_bytes(PaddedRows(spec.shape) / kBlockRows * block_row_bytes),
      multipliers(spec.shape.l * matrix_bytes),
      bias(multipliers + spec.shape.l * spec.shape.n * 4),
      input_scales(bias + std::ssize(spec.bias) * 4),
      total(input_scales + std::ssize(spec.activation.input_scale.values) * 4) {}

}  // namespace blockgemm::gpu
