// Producers that write none of our formats. They are here so that a refusal can name them.
#include <string_view>

#include "absl/strings/ascii.h"
#include "client/checkpoint/producers/producer.h"

namespace blockgemm::checkpoint {
namespace {

void RefuseMethod(const Settings& quantization, Config& /*config*/) {
  const Settings method = quantization["quant_method"];
  method.Refuse(
      "is " + absl::AsciiStrToUpper(method.Text()) +
      ", whose weights are not plain FP4, FP8 or INT4; load the unquantized model with --format");
}

}  // namespace

Producer Foreign() {
  constexpr std::string_view kBitsAndBytes =
      "shows bitsandbytes, whose weights are not plain FP4, FP8 or INT4; load the unquantized "
      "model with "
      "--format";
  return {
      .methods = {"aqlm", "bitnet", "bitsandbytes", "bitsandbytes-4bit", "bitsandbytes-8bit",
                  "eetq", "exl2", "exl3", "fp-quant", "gemma", "higgs", "hqq", "metal", "quanto",
                  "sinq", "spqr", "vptq"},
      .signs = {{".weight.absmax", kBitsAndBytes}, {".SCB", kBitsAndBytes}},
      .read_config = RefuseMethod,
  };
}

}  // namespace blockgemm::checkpoint
