// The Hopper multiply.
//
// wgmma takes A from registers or shared memory and B from shared memory, and only B's width is
// free. So the weights are A, and the tokens are B, 8 to 256 wide. Weights that need decoding pass
// through registers; FP8 goes to the units as it lies. Two producer warps feed a ring of stages
// with plain bulk copies; packing and prepare have already put both operands in shared-memory
// order, so no tensor maps are needed.
//
// Each consumer warpgroup owns 64 rows. While one decodes or adds, another keeps the tensor cores
// busy. FP8 units carry only about 14 bits in their sums, so they start afresh for each tile of K,
// or pair of them, and the result is promoted: added to float32 sums by ordinary instructions, with
// any float32 block scales.
//
// With float32 block scales, a lane applies one of X's for each of its tokens after every 128 k,
// and with wide tiles shared memory cannot deliver so many. Swapped tiles take X as A and the
// weights as B, which leaves a lane two tokens.
//
// K can be split over a block's warpgroups and over a cluster's blocks, part p taking every
// parts-th tile. The parts then meet in shared memory and are added in order. A block that has all
// of K is usually persistent, and the next tile's loads overlap this one's stores.
//
// A fused tile needs no prepare launch: resident.cuh has its tokens.
#pragma once

#include <algorithm>
#include <type_traits>
#include <utility>

#include "kernels/gpu/multiply/wgmma/loop.cuh"
#include "kernels/gpu/multiply/wgmma/pipeline.cuh"
#include "kernels/gpu/multiply/wgmma/strips.cuh"
#include "kernels/gpu/steps/finish.cuh"

namespace blockgemm::gpu {

template <typename Config>
BLOCKGEMM_DEVICE bool SumsLieApart(const WgmmaParams& params) {
  return params.partial_sums != Config::kShared.first_stage;
}

// A consumer warpgroup: for each output tile, multiply and finish.
template <typename Config, InputCase kInput>
class Consumer {
  static constexpr int kDepth = Config::kTile.depth;
  static constexpr bool kSwapped = Config::kTile.swapped;
  static constexpr int kTokens = Config::kTile.own_tokens();
  static constexpr int kRows = Config::kTile.own_rows();
  static constexpr int kOctets = kTokens / 8;
  static constexpr int kThreads = Config::kConsumers * kWarpgroup;
  static constexpr bool kHalves = kDepth <= 2 && kOctets % 2 == 0;

  // Copied in while the tile is multiplied, so that finish waits for no load.
  struct Factors {
    float row_multipliers[kTokens];
    float column_multipliers[kRows];
    float bias[kRows];
  };
  static_assert(sizeof(Factors) == Config::kShared.factor_bytes);

 public:
  BLOCKGEMM_DEVICE Consumer(const WgmmaParams& params, uint8_t* shared, uint32_t warpgroup)
      : params_(params), shared_(shared), warpgroup_(warpgroup), loop_(params, shared, warpgroup) {}

  BLOCKGEMM_DEVICE void Run(OutputTiles<Config> tiles) {
    // Even without a tile: the next kernel takes the end of this one for the end of both.
    if constexpr (Config::kTile.fused) WaitForPreviousKernel();
    int turn = 0;
    int last_token_tile = -1;
    tiles.ForEach([&](const OutputTile& tile) {
      if (kDepth > 1 && last_token_tile >= 0) {
        loop_.PassUnusedStage(Part());
        SyncThreads(kConsumerBarrier, kThreads);  // The last tile's partial sums have been read.
      }
      // Two buffers, as a fast warp may start the next tile while a slow one still finishes.
      Factors& factors =
          reinterpret_cast<Factors*>(shared_ + WgmmaShared::kBarrierBytes)[warpgroup_ * 2 + turn];
      turn ^= 1;
      RequestColumns(tile, factors);
      if constexpr (Config::kTile.fused) {
        PrepareTokens(tile, /*are_resident=*/tile.token_tile == last_token_tile, factors);
      } else {
        RequestRowMultipliers(tile, factors);
      }
      last_token_tile = tile.token_tile;
      loop_.Run(Part(), Parts());
      WaitForOwnCopies();
      if constexpr (kSwapped) {
        FinishSwapped(tile, factors);
      } else if (kDepth == 1 && params_.persistent) {
        Finish(tile, factors);
      } else if (kHalves && Parts() == 2 && params_.finish.output_case != OutputCase::kGeneral) {
        FinishHalves(tile, factors);
      } else {
        FinishParts(tile, factors);
      }
    });
    // A block's barriers must outlive its partner's arrivals.
    if (IsPaired<Config>(params_)) SyncCluster();
  }

 private:
  BLOCKGEMM_DEVICE static uint32_t Thread() { return threadIdx.x % kWarpgroup; }
  BLOCKGEMM_DEVICE int Part() const {
    return SplitRank<Config>(params_) * kDepth + warpgroup_ % kDepth;
  }
  BLOCKGEMM_DEVICE int Parts() const { return kDepth * params_.k_split; }

  BLOCKGEMM_DEVICE int FirstToken() const { return kSwapped ? warpgroup_ * kTokens : 0; }

  BLOCKGEMM_DEVICE int FirstColumn(const OutputTile& tile) const {
    return (tile.row_tile * Config::kTile.row_groups + (kSwapped ? 0 : warpgroup_ / kDepth)) *
           kBlockRows;
  }

  BLOCKGEMM_DEVICE void RequestColumns(const OutputTile& tile, Factors& factors) const {
    const FinishParams& finish = params_.finish;
#pragma unroll
    for (int first = 0; first < kRows; first += kBlockRows) {
      const int index = first + Thread() % kBlockRows;
      const int64_t column =
          int64_t{tile.tokens.matrix} * finish.n + min(FirstColumn(tile) + index, finish.n - 1);
      if (Thread() < kBlockRows) {
        StartCopy(factors.column_multipliers + index, finish.column_multipliers + column);
      } else if (finish.bias != nullptr) {
        StartCopy(factors.bias + index, finish.bias + column);
      } else {
        factors.bias[index] = 0.0F;
      }
    }
  }

  BLOCKGEMM_DEVICE void PrepareTokens(const OutputTile& tile, bool are_resident,
                                      Factors& factors) const {
    const ResidentTokens<Config> resident(params_, shared_);
    if (!are_resident) resident.template Prepare<kInput>(tile.tokens);
    if (Thread() < kTokens) factors.row_multipliers[Thread()] = resident.multipliers()[Thread()];
  }

  BLOCKGEMM_DEVICE void RequestRowMultipliers(const OutputTile& tile, Factors& factors) const {
    const float* multipliers =
        params_.prepare.operands.multipliers + tile.tokens.first_row + FirstToken();
    WaitForPreviousKernel();
#pragma unroll
    for (int first = 0; first < kTokens; first += kWarpgroup) {
      const int token = first + Thread();
      if (token < min(tile.tokens.tokens - FirstToken(), kTokens))
        StartCopy(factors.row_multipliers + token, multipliers + token);
    }
  }

  // Calls body(finish), where finish(octet, sums) writes this lane's outputs of an octet of tokens.
  template <bool kGeneral, typename Body>
  BLOCKGEMM_DEVICE void Finishing(const OutputTile& tile, const Factors& factors, Body body) const {
    const int pair = Thread() / 4;
    const ColumnPair columns{FirstColumn(tile) + pair * 2,
                             reinterpret_cast<const float2*>(factors.column_multipliers)[pair],
                             reinterpret_cast<const float2*>(factors.bias)[pair]};
    const float2* row_multipliers =
        reinterpret_cast<const float2*>(factors.row_multipliers) + Lane() % 4;
    WithFinisher<kGeneral>(params_.finish, tile.tokens, columns, MainLoop<Config>::Gain(),
                           [&](auto finisher) {
                             body(finisher, [&](int octet, const auto&... quads) {
                               finisher.Octet(octet, row_multipliers[octet * 4], quads...);
                             });
                           });
  }

  // Straight from registers, and therefore unrolled, which only the short output cases can afford.
  BLOCKGEMM_DEVICE void Finish(const OutputTile& tile, const Factors& factors) const {
    SyncThreads(kWarpgroupBarrier + warpgroup_, kWarpgroup);
    FinishOctets<kOctets>(
        tile, factors, [](int i) { return i; }, [&](int i) { return loop_.Quad(i); });
  }

  // Finishes octet_of(i) from sums_of(i). The loads of C overlap as far as there are registers.
  template <int kCount, typename OctetOf, typename SumsOf>
  BLOCKGEMM_DEVICE void FinishOctets(const OutputTile& tile, const Factors& factors,
                                     OctetOf octet_of, SumsOf sums_of) const {
    constexpr int kBatch = Config::kConsumers <= 2 && Config::kUnit == Unit::kE4M3 ? 16 : 8;
    Finishing<false>(tile, factors, [&](const auto& finisher, auto finish) {
#pragma unroll
      for (int first = 0; first < kCount; first += kBatch) {
        float4 c[kBatch];
#pragma unroll
        for (int i = first; i < min(first + kBatch, kCount); ++i)
          c[i - first] = finisher.LoadC(octet_of(i));
#pragma unroll
        for (int i = first; i < min(first + kBatch, kCount); ++i)
          finish(octet_of(i), sums_of(i), c[i - first]);
      }
    });
  }

  // A lane has two tokens, and of every 16 rows four adjacent ones, which it stores at once.
  BLOCKGEMM_DEVICE void FinishSwapped(const OutputTile& tile, const Factors& factors) const {
    const FinishParams& finish = params_.finish;
    const int token = Thread() / kLanes * kWarpRows + Lane() / 4;
    const int first_column = FirstColumn(tile) + Lane() % 4 * 4;
    SyncThreads(kWarpgroupBarrier + warpgroup_, kWarpgroup);
    const float row_multipliers[] = {factors.row_multipliers[token],
                                     factors.row_multipliers[token + 8]};
    const int64_t first =
        int64_t{tile.tokens.first_row + FirstToken() + token} * finish.n + first_column;
    const auto exists = [&](int strip, int half) {
      return FirstToken() + token + half * 8 < tile.tokens.tokens &&
             first_column + strip * kWarpRows < finish.n;
    };
    const auto four_of = [&](int strip, int half) {
      const int four = strip * 4 + Lane() % 4;
      const float4 multipliers = reinterpret_cast<const float4*>(factors.column_multipliers)[four];
      const float4 bias = reinterpret_cast<const float4*>(factors.bias)[four];
      const float4 even = loop_.Quad(strip * 2);
      const float4 odd = loop_.Quad(strip * 2 + 1);
      const auto scaled = [&](float upper, float lower, float multiplier, float own_bias) {
        return Scaled(half == 0 ? upper : lower, row_multipliers[half], multiplier * finish.alpha,
                      own_bias);
      };
      return float4{scaled(even.x, even.z, multipliers.x, bias.x),
                    scaled(odd.x, odd.z, multipliers.y, bias.y),
                    scaled(even.y, even.w, multipliers.z, bias.z),
                    scaled(odd.y, odd.w, multipliers.w, bias.w)};
    };
    WithOutputCase<false>(finish, [&](auto output) {
      StoreStrips<kRows / kWarpRows>(output, finish, first, exists, four_of);
    });
  }

  // Two parts trade every other octet, and add what they get to the ones in their registers.
  BLOCKGEMM_DEVICE void FinishHalves(const OutputTile& tile, const Factors& factors) const {
    const int part = Part();
    const auto quad = [&](int pair, bool odd) {
      const float4 first = loop_.Quad(pair * 2);
      const float4 second = loop_.Quad(pair * 2 + 1);
      return odd ? second : first;
    };
    float4* const sums = reinterpret_cast<float4*>(shared_ + params_.partial_sums);
    AwaitRoomForSums(kDepth == 1);
#pragma unroll
    for (int pair = 0; pair < kOctets / 2; ++pair) {
      if constexpr (kDepth == 1) {
        Send(InBlock(SharedAddress(sums + threadIdx.x), part ^ 1) + pair * kThreads * 16,
             quad(pair, part == 0), InBlock(SumsBarrier(), part ^ 1));
      } else {
        sums[pair * kThreads + (threadIdx.x ^ kWarpgroup)] = quad(pair, part == 0);
      }
    }
    if constexpr (kDepth == 1) {
      AwaitSentOctets(kOctets / 2);
    } else {
      SyncThreads(kConsumerBarrier, kThreads);
    }
    FinishOctets<kOctets / 2>(
        tile, factors, [&](int pair) { return pair * 2 + part; },
        [&](int pair) { return Add(quad(pair, part == 1), sums[pair * kThreads + threadIdx.x]); });
  }

  // The cluster's blocks, and then a block's parts, take the octets in turn. Every part sends its
  // sums to the block that owns them.
  BLOCKGEMM_DEVICE void FinishParts(const OutputTile& tile, const Factors& factors) const {
    const int split = params_.k_split;
    const int rank = SplitRank<Config>(params_);
    const int octets = CeilDiv<uint32_t>(tile.tokens.tokens, 8);
    // [own octet][row group][part][thread]
    const int octet_stride = Config::kConsumers * split * kWarpgroup;
    float4* const first = reinterpret_cast<float4*>(shared_ + params_.partial_sums) +
                          warpgroup_ / kDepth * Parts() * kWarpgroup + Thread();
    const int own_octets = Exchange(first + Part() * kWarpgroup, octet_stride, octets);

    // Several octets at a time, so that their loads overlap.
    constexpr int kBatch = std::min(CeilDiv(kOctets, kDepth), 4);
    Finishing<true>(tile, factors, [&](const auto& finisher, auto finish) {
#pragma unroll 1
      for (int own = warpgroup_ % kDepth; own < own_octets; own += kBatch * kDepth) {
        const auto octet_of = [&](int i) { return (own + i * kDepth) * split + rank; };
        float4 c[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) c[i] = finisher.LoadC(octet_of(i));
        float4 sums[kBatch];
#pragma unroll
        for (float4& sum : sums) sum = {-0.0F, -0.0F, -0.0F, -0.0F};  // Adding this changes no bit.
#pragma unroll 1
        for (int block = 0; block < split; ++block) {
#pragma unroll
          for (int i = 0; i < kBatch * kDepth; ++i) {
            const int octet = min(own + i / kDepth * kDepth, own_octets - 1);
            sums[i / kDepth] =
                Add(sums[i / kDepth],
                    first[octet * octet_stride + (block * kDepth + i % kDepth) * kWarpgroup]);
          }
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (own + i * kDepth < own_octets) finish(octet_of(i), sums[i], c[i]);
        }
      }
    });
  }

  // Returns the number of octets that this block owns, once all their parts have arrived.
  BLOCKGEMM_DEVICE int Exchange(float4* place, int octet_stride, int octets) const {
    const int split = params_.k_split;
    const bool in_l2 = !Config::kTile.fused && params_.exchange != nullptr;
    AwaitRoomForSums(split > 1 && !in_l2);
    if (split == 1) {
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) place[octet * kThreads] = loop_.Quad(octet);
      SyncThreads(kConsumerBarrier, kThreads);
      return octets;
    }
    if (in_l2) return ExchangeInL2(place, octet_stride, octets);
    const int own_octets =
        Deal(place, octet_stride, octets, [&](int owner, float4* at, const float4& sums) {
          Send(InBlock(SharedAddress(at), owner), sums, InBlock(SumsBarrier(), owner));
        });
    AwaitSentOctets(own_octets * (split - 1));
    return own_octets;
  }

  // The blocks of a tile follow each other in the grid, so those that wait never keep out one that
  // they wait for.
  BLOCKGEMM_DEVICE int ExchangeInL2(float4* place, int octet_stride, int octets) const {
    const int split = params_.k_split;
    const int rank = blockIdx.x;
    const int tile = blockIdx.z * gridDim.y + blockIdx.y;
    const auto copy_of = [&](int block, const float4* at) {
      const int offset = at - reinterpret_cast<const float4*>(shared_ + params_.partial_sums);
      return static_cast<float4*>(params_.exchange) +
             ((tile * split + block) * params_.exchange_pitch + offset);
    };
    const int own_octets =
        Deal(place, octet_stride, octets,
             [&](int owner, float4* at, const float4& sums) { *copy_of(owner, at) = sums; });
    SyncThreads(kConsumerBarrier, kThreads);
    if (threadIdx.x == 0) MeetInL2(params_.prepare.arrivals + tile, split);
    SyncThreads(kConsumerBarrier, kThreads);
#pragma unroll 1
    for (int block = 0; block < split; ++block) {
      float4* at = place + (block - rank) * kDepth * kWarpgroup;
#pragma unroll 1
      for (int own = 0; block != rank && own < own_octets; ++own, at += octet_stride)
        StartCopy(SharedAddress(at), copy_of(rank, at));
    }
    WaitForOwnCopies();
    SyncThreads(kConsumerBarrier, kThreads);
    return own_octets;
  }

  // Calls send(owner, place, sums) for the octets of other blocks, and counts this one's.
  template <typename SendOctet>
  BLOCKGEMM_DEVICE int Deal(float4* place, int octet_stride, int octets, SendOctet send) const {
    const int rank = SplitRank<Config>(params_);
    int owner = 0;
    int own_octets = 0;
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      if (octet >= octets) break;
      // The network between blocks is slow even from a block to itself.
      if (owner == rank) {
        *place = loop_.Quad(octet);
        ++own_octets;
      } else {
        send(owner, place, loop_.Quad(octet));
      }
      if (++owner == params_.k_split) {
        owner = 0;
        place += octet_stride;
      }
    }
    return own_octets;
  }

  // Sums that take the place of the stages must wait until nobody reads those.
  BLOCKGEMM_DEVICE void AwaitRoomForSums(bool in_cluster) const {
    if (!SumsLieApart<Config>(params_)) {
      SyncThreads(kConsumerBarrier, kThreads);
      if (in_cluster) ArriveAtCluster();
    }
    if (in_cluster) WaitForCluster();
  }

  BLOCKGEMM_DEVICE uint32_t SumsBarrier() const {
    return SharedAddress(shared_) + WgmmaShared::kSumsBarrier;
  }

  BLOCKGEMM_DEVICE void AwaitSentOctets(int octets) const {
    if (threadIdx.x == 0) ArriveAndExpect(SumsBarrier(), octets * kThreads * 16);
    SyncThreads(kConsumerBarrier, kThreads);
    WaitForPhase(SumsBarrier(), 0);
  }

  const WgmmaParams& params_;
  uint8_t* shared_;
  uint32_t warpgroup_;  // Row group * kDepth + place along K.
  MainLoop<Config> loop_;
};

// A block can start beside one of prepare's only with at most 128 registers a thread, which is what
// a bound of 512 threads leaves.
BLOCKGEMM_HOST_DEVICE constexpr int BoundThreads(const WgmmaTile& tile, Packing packing) {
  const bool fits = tile.streams() && !LayoutOf(packing).float_scale;
  return std::max(tile.threads(), fits ? 512 : 0);
}

template <Packing kPacking, Unit kUnit, int kTileIndex, int kCaseIndex>
__global__ void __launch_bounds__(BoundThreads(kWgmmaTiles[kTileIndex], kPacking), 1)
    WgmmaMultiply(const __grid_constant__ WgmmaParams params) {
  using Config = WgmmaConfig<kPacking, kUnit, kTileIndex>;
  extern __shared__ __align__(WgmmaShared::kSwizzlePeriod) uint8_t wgmma_shared[];
  const Ring<Config> ring(wgmma_shared, params.stages);
  const int warp = Warp();
  if constexpr (Config::kTile.fused) {
    PrefetchWeights(params.prepare.prefetch);
    if (params.in_layer) LetNextKernelStart();
  }
  ring.InitBarriers(warp, IsPaired<Config>(params));
  const OutputTiles<Config> tiles(params);
  __syncthreads();
  if (IsPaired<Config>(params)) SyncCluster();
  // The block can now take partial sums. The producers say so too, though their exit would count:
  // after arriving, a consumer stops at any exit instruction, even one that it does not take, until
  // all have arrived, and the producers would wait for it.
  if (params.k_split > 1 && params.exchange == nullptr && SumsLieApart<Config>(params))
    ArriveAtCluster();

  const int producer = warp - Config::kConsumers * 4;
  if (producer >= 0) {
    if constexpr (Config::kBorrowsRegisters) ShrinkRegisters<Config::kConsumers == 2 ? 24 : 32>();
    if (producer == 0) ProduceWeights(params, ring, tiles);
    if (producer == 1 && !Config::kTile.fused) ProduceOperands(params, ring, tiles);
  } else {
    if constexpr (Config::kBorrowsRegisters) GrowRegisters<Config::kConsumers == 2 ? 240 : 112>();
    Consumer<Config, InputCase{kCaseIndex}>(params, wgmma_shared, static_cast<uint32_t>(warp) / 4)
        .Run(tiles);
  }
}

// Quantized X has a version of its own only on the units that it usually meets.
constexpr InputCase CompiledCase(const WgmmaTile& tile, Packing packing, Unit unit,
                                 InputCase input_case) {
  const bool on_fp8_units = input_case != InputCase::kUnquantized && HasE4M3Decoder(packing);
  return tile.fused && on_fp8_units == (unit == Unit::kE4M3) ? FusedCase(packing, input_case)
                                                             : InputCase::kGeneral;
}

template <Packing kPacking, Unit kUnit, int kTileIndex, int kCaseIndex>
const void* WgmmaKernelIfCompiled() {
  constexpr WgmmaTile kTile = kWgmmaTiles[kTileIndex];
  if constexpr (IsCompiled(kTile, kPacking, kUnit)) {
    constexpr InputCase kCase = CompiledCase(kTile, kPacking, kUnit, InputCase{kCaseIndex});
    return Handle(WgmmaMultiply<kPacking, kUnit, kTileIndex, static_cast<int>(kCase)>);
  }
  return nullptr;
}

template <Packing kPacking, Unit kUnit>
const void* WgmmaKernel(int tile, InputCase input_case) {
  static const auto kernels = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return std::array{
        WgmmaKernelIfCompiled<kPacking, kUnit, kIndex / kInputCases, kIndex % kInputCases>()...};
  }
  (std::make_index_sequence<kWgmmaTiles.size() * kInputCases>());
  return kernels[tile * kInputCases + static_cast<int>(input_case)];
}

}  // namespace blockgemm::gpu
