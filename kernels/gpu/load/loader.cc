#include "kernels/gpu/load/loader.h"

#include <algorithm>
#include <bit>
#include <map>
#include <utility>

#include "base/status.h"
#include "kernels/activation.h"
#include "kernels/gpu/load/staging.h"

namespace blockgemm::gpu {
namespace {

constexpr int64_t kLeastBufferBytes = int64_t{1} << 20;
constexpr int64_t kMostSpareBytes = int64_t{256} << 20;

}  // namespace

std::shared_ptr<LoaderPool> LoaderPool::Of(int ordinal) {
  static absl::Mutex mutex(absl::kConstInit);
  static auto* const pools = new std::map<int, std::weak_ptr<LoaderPool>>;
  const absl::MutexLock lock(&mutex);
  std::shared_ptr<LoaderPool> pool = (*pools)[ordinal].lock();
  if (pool == nullptr) (*pools)[ordinal] = pool = std::make_shared<LoaderPool>();
  return pool;
}

absl::StatusOr<LoaderPool::Buffer> LoaderPool::Take(int64_t bytes) {
  {
    const absl::MutexLock lock(&mutex_);
    const auto fit = std::ranges::lower_bound(spare_, bytes, {}, &Buffer::bytes);
    if (fit != spare_.end()) {
      Buffer buffer = std::move(*fit);
      spare_.erase(fit);
      return buffer;
    }
  }
  bytes = static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max(bytes, kLeastBufferBytes)));
  BLOCKGEMM_ASSIGN_OR_RETURN(PinnedMemory memory, AllocatePinned(bytes));
  return Buffer{std::move(memory), bytes};
}

// A large buffer serves any slab, so the smallest go first.
void LoaderPool::Return(Buffer buffer) {
  if (buffer.memory == nullptr || buffer.bytes > kMostSpareBytes) return;
  const absl::MutexLock lock(&mutex_);
  spare_.insert(std::ranges::lower_bound(spare_, buffer.bytes, {}, &Buffer::bytes),
                std::move(buffer));
  int64_t total = 0;
  for (const Buffer& each : spare_) total += each.bytes;
  for (; total > kMostSpareBytes; spare_.erase(spare_.begin())) total -= spare_.front().bytes;
}

absl::StatusOr<Stream> LoaderPool::TakeStream() {
  const absl::MutexLock lock(&mutex_);
  if (streams_.empty()) return CreateStream();
  Stream stream = std::move(streams_.back());
  streams_.pop_back();
  return stream;
}

void LoaderPool::Return(Stream stream) {
  const absl::MutexLock lock(&mutex_);
  if (stream != nullptr) streams_.push_back(std::move(stream));
}

SlabLoader::~SlabLoader() {
  if (!Finish().ok()) return;
  pool_.Return(std::move(buffer_));
  pool_.Return(std::move(own_stream_));
}

bool SlabLoader::TakeFlag() const {
  return std::exchange(*reinterpret_cast<uint32_t*>(memory() + StagingOffsets::kFlag), 0) != 0;
}

absl::Status SlabLoader::Finish() {
  if (stream_ == nullptr) return absl::OkStatus();
  BLOCKGEMM_RETURN_IF_ERROR(Check(cudaStreamSynchronize(stream_), "load a weight"));
  if (buffer_.memory != nullptr) wide_scales_ |= TakeFlag();
  return absl::OkStatus();
}

absl::Status SlabLoader::Begin(int64_t bytes) {
  BLOCKGEMM_RETURN_IF_ERROR(Check(cudaSetDevice(ordinal_), "select the device"));
  BLOCKGEMM_RETURN_IF_ERROR(Finish());
  if (stream_ == nullptr) {
    BLOCKGEMM_ASSIGN_OR_RETURN(own_stream_, pool_.TakeStream());
    stream_ = own_stream_.get();
  }
  if (bytes <= buffer_.bytes) return absl::OkStatus();
  pool_.Return(std::exchange(buffer_, {}));
  BLOCKGEMM_ASSIGN_OR_RETURN(buffer_, pool_.Take(bytes));
  TakeFlag();
  return absl::OkStatus();
}

absl::Status SlabLoader::Quantize(const WeightSpec& spec, DType type, const uint8_t* values,
                                  WeightSlab& slab, bool& finite) {
  const WeightShape& shape = spec.shape;
  const StagingOffsets offsets(shape, slab.rows, SizeOf(type));
  BLOCKGEMM_RETURN_IF_ERROR(Begin(offsets.total));
  uint8_t* const dense = memory() + StagingOffsets::kValues;
  CopyPadded(values, slab.rows, shape.k * SizeOf(type), offsets.padded_k * SizeOf(type), dense);
  auto* const scales = reinterpret_cast<GlobalScale*>(memory() + StagingOffsets::kGlobalScales);
  for (int64_t row = 0; row < slab.rows; ++row) {
    scales[row] = GlobalScaleOf(spec, slab.matrix, slab.first_row + row);
  }

  const StagedSlab staged = SlabIn(memory(), offsets, shape, slab.rows);
  QuantizeParams params = {staged, dense,
                           type,   RecipeOfWeight(shape),
                           scales, reinterpret_cast<uint32_t*>(memory() + StagingOffsets::kFlag)};
  const Launch launch = {dim3(params.by_rows() ? staged.rows : staged.k_tiles), kQuantizeThreads};
  BLOCKGEMM_RETURN_IF_ERROR(Enqueue(QuantizeSlabKernel(), launch, &params, stream_));
  BLOCKGEMM_RETURN_IF_ERROR(Check(cudaStreamSynchronize(stream_), "quantize a weight"));
  finite = !TakeFlag();

  const int64_t row_bytes = CodeBytesPerRow(shape.element, shape.k);
  for (int64_t row = 0; row < slab.rows; ++row) {
    uint8_t* const end =
        std::copy_n(staged.codes + row * staged.pitch(), row_bytes, &slab.codes[row * row_bytes]);
    if (HasNibbles(shape.element) && shape.k % 2 == 1) end[-1] &= 0xF;
  }
  std::copy_n(staged.scales, slab.scales.size(), slab.scales.begin());
  return absl::OkStatus();
}

absl::Status SlabLoader::Pack(const WeightSpec& spec, const WeightSlab& slab, Packing packing,
                              uint8_t* weight) {
  BLOCKGEMM_RETURN_IF_ERROR(Begin(StagingOffsets(spec.shape, slab.rows, 0).total));
  PackParams params = StageForPacking(spec, slab, packing, memory(), weight);
  const Launch launch = {dim3(params.padded_rows() * kLanes / kPackThreads), kPackThreads};
  return Enqueue(PackSlabKernel(), launch, &params, stream_);
}

absl::Status SlabLoader::Copy(absl::Span<const float> values, uint8_t* to) {
  if (values.empty()) return absl::OkStatus();
  BLOCKGEMM_RETURN_IF_ERROR(Begin(0));
  return Check(cudaMemcpyAsync(to, values.data(), values.size() * sizeof(float),
                               cudaMemcpyHostToDevice, stream_),
               "copy a weight to the device");
}

}  // namespace blockgemm::gpu
