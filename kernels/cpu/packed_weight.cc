#include "kernels/cpu/packed_weight.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "hwy/aligned_allocator.h"
#include "hwy/cache_control.h"
#include "kernels/formats/codec.h"
#include "kernels/formats/quantize.h"
#include "kernels/weights/segments.h"

namespace blockgemm::cpu {
namespace {

int64_t TileBytes(const WeightShape& shape) {
  const TileLayout layout(shape);
  return shape.l * CeilDiv(shape.n, kPanelRows) * layout.tiles_per_panel * layout.bytes;
}

// Copies a row's cells to its lane of a panel: `per_tile` cells to each tile, kPanelRows apart.
template <int64_t kCellBytes>
void Scatter(const uint8_t* row, int64_t row_bytes, int64_t per_tile, int64_t tile_bytes,
             uint8_t* lane) {
  for (int64_t done = 0; done < row_bytes; lane += tile_bytes) {
    for (int64_t cell = 0; cell < per_tile && done < row_bytes; ++cell, done += kCellBytes) {
      uint8_t* target = lane + cell * kPanelRows * kCellBytes;
      if (done + kCellBytes <= row_bytes) {
        std::memcpy(target, row + done, kCellBytes);
      } else {
        *target = row[done];  // Half a word ends the row.
      }
    }
  }
}

}  // namespace

TileLayout::TileLayout(const WeightShape& shape)
    : element(shape.element),
      scale_type(InfoOf(shape.format).block_k == 0 ? ScaleType::kNone : InfoOf(shape).scale_type),
      block_k(InfoOf(shape).block_k == 0 ? kTileK : InfoOf(shape).block_k),
      code_bytes(kPanelRows * CodeBytesPerRow(element, kTileK)),
      zero_points(code_bytes + kPanelRows * (kTileK / block_k) * SizeOf(ScaleType::kBf16)),
      bytes(code_bytes + kPanelRows * (kTileK / block_k) * SizeOf(scale_type)),
      tiles_per_panel(CeilDiv(shape.k, kTileK)) {}

PackedWeight::PackedWeight(WeightSpec weight_spec, std::shared_ptr<void> memory)
    : Weight(std::move(weight_spec)),
      layout_(spec().shape),
      memory_(std::move(memory)),
      tiles_(static_cast<uint8_t*>(memory_.get())),
      row_scales_(reinterpret_cast<float*>(tiles_ + TileBytes(spec().shape))) {}

int64_t PackedWeight::Bytes(const WeightShape& shape) {
  return TileBytes(shape) + shape.l * shape.n * SizeOf(DType::kF32);
}

absl::StatusOr<std::unique_ptr<Weight>> PackedWeight::Load(const WeightSource& source,
                                                           int threads) {
  const int64_t bytes = Bytes(source.spec().shape);
  const std::shared_ptr<uint8_t[]> memory = hwy::AllocateAligned<uint8_t>(bytes);
  if (memory == nullptr) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("the host has no room for a weight of %d bytes", bytes));
  }
  return Load(source, threads, memory);
}

absl::StatusOr<std::unique_ptr<Weight>> PackedWeight::Load(const WeightSource& source, int threads,
                                                           std::shared_ptr<void> memory) {
  auto weight = std::make_unique<PackedWeight>(source.spec(), std::move(memory));
  BLOCKGEMM_RETURN_IF_ERROR(ForEachSlab(source, threads, [&](const WeightSlab& slab, int) {
    weight->Pack(slab);
    return absl::OkStatus();
  }));
  return weight;
}

int64_t PackedWeight::Offset(int64_t matrix, int64_t row) const {
  const int64_t panel = matrix * CeilDiv(spec().shape.n, kPanelRows) + row / kPanelRows;
  return panel * layout_.tiles_per_panel * layout_.bytes;
}

void PackedWeight::Pack(const WeightSlab& slab) {
  static_assert(kSlabRows % kPanelRows == 0, "threads must not share a panel");
  const WeightShape& shape = spec().shape;
  const FormatInfo info = InfoOf(shape.format);
  const int64_t code_bytes = CodeBytesPerRow(shape.element, shape.k);
  const int64_t scale_bytes = ScaleBytesPerRow(shape);
  const int64_t words = layout_.code_bytes / kPanelRows / 2;
  const int64_t blocks = kTileK / layout_.block_k;

  for (int64_t i = 0; i < slab.rows; ++i) {
    const int64_t row = slab.first_row + i;
    const int64_t lane = row % kPanelRows;
    uint8_t* panel = &tiles_[Offset(slab.matrix, row)];
    if (lane == 0) std::fill_n(panel, layout_.tiles_per_panel * layout_.bytes, 0);
    Scatter<2>(&slab.codes[i * code_bytes], code_bytes, words, layout_.bytes, panel + 2 * lane);

    const uint8_t* scales = slab.scales.data() + i / info.block_rows * scale_bytes;
    uint8_t* scale_lane = panel + layout_.code_bytes + lane * SizeOf(layout_.scale_type);
    auto row_scale = static_cast<float>(GlobalMultiplier(spec(), slab.matrix, row));
    if (layout_.scale_type == ScaleType::kNone) {
      row_scale *= ScaleAt(info.scale_type, scales, 0);
    } else if (IsInt4(layout_.scale_type)) {
      PackInt4Groups(scales, lane, panel);
    } else if (layout_.scale_type == ScaleType::kF32) {
      Scatter<4>(scales, scale_bytes, blocks, layout_.bytes, scale_lane);
    } else {
      Scatter<1>(scales, scale_bytes, blocks, layout_.bytes, scale_lane);
    }
    row_scales_[slab.matrix * shape.n + row] = row_scale;
  }
}

void PackedWeight::PackInt4Groups(const uint8_t* groups, int64_t lane, uint8_t* panel) const {
  const int64_t per_tile = kTileK / layout_.block_k;
  const int64_t last = ScalesPerRow(spec().shape) - 1;
  for (int64_t i = 0; i < layout_.tiles_per_panel * per_tile; ++i) {
    const uint8_t* group = groups + std::min(i, last) * SizeOf(layout_.scale_type);
    uint8_t* tile = panel + i / per_tile * layout_.bytes;
    const int64_t place = i % per_tile * kPanelRows + lane;
    std::memcpy(tile + layout_.code_bytes + place * 2, group, 2);
    if (HasZeroPoints(layout_.scale_type)) tile[layout_.zero_points + place] = group[2];
  }
}

void PackedWeight::EvictFromCache() const {
  constexpr int64_t kCacheLine = 64;
  const int64_t bytes = TileBytes(spec().shape);
  for (int64_t i = 0; i < bytes; i += kCacheLine) hwy::FlushCacheline(&tiles_[i]);
}

}  // namespace blockgemm::cpu
