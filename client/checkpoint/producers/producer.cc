#include "client/checkpoint/producers/producer.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"

namespace blockgemm::checkpoint {

// Each is defined in the file of its name.
Producer AutoRound();
Producer CompressedTensors();
Producer DeepSeek();
Producer Fbgemm();
Producer Foreign();
Producer Gguf();
Producer GptOss();
Producer GptqAwq();
Producer Mistral();
Producer ModelOpt();
Producer Quark();
Producer Torchao();

const std::vector<Producer>& Producers() {
  static const std::vector<Producer> producers = {
      ModelOpt(), Quark(),   AutoRound(), CompressedTensors(), DeepSeek(), Fbgemm(),
      GptOss(),   Mistral(), Torchao(),   GptqAwq(),           Gguf(),     Foreign()};
  return producers;
}

const TensorName* FindTensorName(Container container, std::string_view name) {
  static const auto names = [] {
    std::map<std::pair<bool, std::string_view>, TensorName> all;
    for (const Producer& producer : Producers()) {
      const bool in_gguf = producer.container == Container::kGguf;
      all[{in_gguf, "weight"}] = {"weight", Role::kValues, true};
      all[{in_gguf, "bias"}] = {"bias", Role::kBias, true};
      for (const TensorName& each : producer.tensors) all[{in_gguf, each.name}] = each;
    }
    return all;
  }();
  const auto found = names.find({container == Container::kGguf, name});
  return found == names.end() ? nullptr : &found->second;
}

std::string MethodOf(const Settings& quantization) {
  std::string method = quantization["quant_method"].Word();
  std::ranges::replace(method, '_', '-');
  return method;
}

std::optional<Block> ReadBlock(const Settings& extents) {
  if (extents.empty()) return std::nullopt;
  std::vector<std::string> texts;
  for (const Settings& extent : extents.Items()) texts.push_back(extent.Text());
  if (texts.size() == 1) texts = absl::StrSplit(std::string(texts[0]), 'x');
  int32_t rows = 0;
  int32_t columns = 0;
  if (texts.size() != 2 || !absl::SimpleAtoi(texts[0], &rows) ||
      !absl::SimpleAtoi(texts[1], &columns)) {
    extents.Refuse("must be two whole numbers: a block's rows and columns");
  }
  return Block{std::max(rows, 0), std::max(columns, 0)};
}

}  // namespace blockgemm::checkpoint
