// A producer is a library or a lab that writes checkpoints. Each has one file here, which describes
// its tensor names and reads its config. To add one, write that file and list it in producer.cc.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "client/checkpoint/producers/config.h"
#include "client/checkpoint/producers/scheme.h"
#include "client/checkpoint/readers/checkpoint.h"
#include "client/checkpoint/readers/settings.h"

namespace blockgemm::checkpoint {

// What a tensor is to its layer.
enum class Role : uint8_t {
  kValues,         // Codes or dense values, [N, K] or a stack in either order.
  kBlocks,         // Codes with an axis for the bytes of a block, [..., N, K / 32, 16].
  kScales,         // Multiply the codes: by block, by channel or for the whole tensor.
  kGlobalScale,    // NVFP4's second level, as a multiplier.
  kGlobalDivisor,  // The same, as a divisor.
  kInputScale,     // Calibrated for X, as a multiplier.
  kInputDivisor,
  kBias,
  kZeroPoint,   // Must be all zeros, but in INT4.
  kGroupIndex,  // The group of each column, which must be in order.
  kShape,       // Must be the layer's [N, K].
  kHarmless,    // No part of the product, such as a KV cache's scale.
};

// A tensor is called LAYER.NAME, or LAYER_NAME where a module holds several layers. Models mix
// conventions, so every producer's names hold in every file, and no two may give a name two roles.
struct TensorName {
  std::string_view name;
  Role role;
  bool common = false;  // Unquantized models use the name for parameters of their own.
};

// A layer whose tensors are named in some other way.
struct Location {
  std::string layer;
  std::vector<std::string> prefixes;  // What stands before the NAME of its other tensors.
  Role role = Role::kValues;
};

// A tensor whose name contains `text` shows something that we cannot follow.
struct Sign {
  std::string_view text;
  std::string_view refusal;  // Follows the tensor's name in the message.
};

inline constexpr std::string_view kRotatesInput =
    "shows a rotation of X at run time, which the server does not apply; export the model with its "
    "rotations folded into the weights";

struct Producer {
  Container container = Container::kSafetensors;
  // Its values of quant_method, in lower case and with "-" for "_".
  std::vector<std::string_view> methods;
  // Keys that show its hand in a config with another producer's method, or with none.
  std::vector<std::string_view> own_keys;
  std::string_view config_file;  // Its own, besides config.json.
  std::vector<TensorName> tensors;
  std::vector<Sign> signs;
  // Recognizes a tensor of values that `tensors` cannot describe.
  std::optional<Location> (*locate)(const std::string& tensor) = nullptr;
  // Cuts up a tensor that serves several layers, so that each finds its piece beside it.
  void (*split_shared)(Tensors& tensors) = nullptr;
  // Both account for every key that they know. Several producers may read one config.
  void (*read_config)(const Settings& quantization, Config& config) = nullptr;
  void (*read_header)(const Settings& metadata, Config& config) = nullptr;
};

// Where several speak of one layer, the earlier one wins.
const std::vector<Producer>& Producers();

// Null for a name that no producer of such files uses.
const TensorName* FindTensorName(Container container, std::string_view name);

// quant_method, spelled as in Producer::methods.
std::string MethodOf(const Settings& quantization);

// Reads [128, 128] or "128x128". Empty for null.
std::optional<Block> ReadBlock(const Settings& extents);

}  // namespace blockgemm::checkpoint
