// What a config says of a layer, in terms that belong to no producer.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "kernels/formats/layout.h"

namespace blockgemm::checkpoint {

// The values under one scale. An extent of 0 is the whole axis.
struct Block {
  int64_t rows = 0;
  int64_t columns = 0;

  bool operator==(const Block&) const = default;
};

inline constexpr Block kPerTensor = {0, 0};
inline constexpr Block kPerChannel = {1, 0};
inline constexpr Block kFp8Block = {128, 128};
inline constexpr Block kMxBlock = {1, 32};
inline constexpr Block kNvBlock = {1, 16};

// How a layer's activations are quantized. The default suits a file without a config.
struct Q {
  enum class Kind : uint8_t {
    kStaticOrNone,    // By the layer's input scale; weight-only if it has none.
    kStaticIfStored,  // The same, but all such layers have an input scale, or none does.
    kStatic,          // By the layer's input scale, which it must have.
    kDynamic,         // `text` is as ParseActivation reads it. Empty is the format's default.
    kUnknown,         // `text` says why. Only --activation can settle it.
  };

  Kind kind = Kind::kStaticOrNone;
  std::string text;

  static Q None() { return {Kind::kDynamic, "none"}; }
  static Q Static() { return {Kind::kStatic}; }
  static Q Dynamic(std::string recipe) { return {Kind::kDynamic, std::move(recipe)}; }
  static Q Unknown(std::string why) { return {Kind::kUnknown, std::move(why)}; }
  // For a way of quantizing activations that the server lacks.
  static Q Lacking(const std::string& way) {
    return Unknown("its activations are quantized as " + way + ", which the server does not do");
  }

  bool is_static() const { return kind < Kind::kDynamic; }
  bool operator==(const Q&) const = default;
};

// How 4-bit integers lie in 32-bit words. Zero points are packed along N.
struct Int4Scheme {
  enum class Packing : uint8_t {
    kCompressedTensors,  // [N, K / 8]
    kGptq,               // [K / 8, N]
    kAwq,                // [K, N / 8], in the order 0 2 4 6 1 3 5 7
  };

  Packing packing = Packing::kCompressedTensors;
  bool zero_points_less_one = false;  // As in GPTQ's first format.
  int64_t group_size = ScaleGroups::kWholeRow;
  bool symmetric = true;

  bool operator==(const Int4Scheme&) const = default;
};

// Tensors of floats settle a layer's format. `bits` and `block` only tell which of a config's
// schemes is meant for them, and settle shapes that fit several blocks.
struct Scheme {
  int64_t bits = 0;  // Of a weight's code; 0 if the config does not say.
  std::optional<Block> block;
  Q q;
  std::optional<Layout> scale_layout = Layout::kRowMajor;  // Empty if the scales may be swizzled.
  bool needs_global_scale = true;                          // In NVFP4.
  std::optional<ScaleKind> global_scale_kind;              // Which way the producer means NVFP4's.
  std::string foreign;  // If the weights are in none of our formats, what they are in.
  std::optional<Int4Scheme> int4;

  static Scheme Int4(const Int4Scheme& int4, Q q) {
    if (int4.group_size < 1 && int4.group_size != ScaleGroups::kWholeRow) {
      return Foreign("int4 in groups of " + std::to_string(int4.group_size));
    }
    return {.bits = 4, .q = std::move(q), .int4 = int4};
  }
  static Scheme Foreign(std::string name) { return {.foreign = std::move(name)}; }
  bool operator==(const Scheme&) const = default;
};

}  // namespace blockgemm::checkpoint
