// info, list and delete.
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/cli/commands.h"
#include "client/cli/terminal.h"
#include "kernels/formats/names.h"
#include "kernels/status.h"

namespace blockgemm::cli {

absl::Status Info(const Client& client) {
  BLOCKGEMM_ASSIGN_OR_RETURN(const ServerInfo info, client.Info());
  const auto append_name = [](std::string* out, Format format) { out->append(NameOf(format)); };
  const Limits& limits = info.limits;
  Print({
      {"build", info.build},
      {"instance", info.instance_id},
      {"device", absl::StrFormat("%s (%s, %s)", info.device, info.device_model,
                                 ByteText(info.device_memory_bytes))},
      {"formats", absl::StrJoin(info.formats, " ", append_name)},
      {"weights", absl::StrFormat("%d (%s)", info.weight_count, ByteText(info.weight_bytes))},
      {"shared memory", info.shared_memory ? "on" : "off"},
      {"max_message_bytes", absl::StrCat(limits.max_message_bytes)},
      {"max_in_flight_bytes", absl::StrCat(limits.max_in_flight_bytes)},
      {"max_weight_bytes", absl::StrCat(limits.max_weight_bytes)},
      {"max_upload_bytes", absl::StrCat(limits.max_upload_bytes)},
      {"max_rpcs", absl::StrCat(limits.max_rpcs)},
      {"stream_depth", absl::StrCat(limits.stream_depth)},
      {"max_merge", absl::StrCat(limits.max_merge)},
      {"max_m", absl::StrCat(limits.max_m)},
      {"max_n", absl::StrCat(limits.max_n)},
      {"max_k", absl::StrCat(limits.max_k)},
      {"max_l", absl::StrCat(limits.max_l)},
      {"max_shm_regions", absl::StrCat(limits.max_shm_regions)},
      {"shm_region_bytes", absl::StrCat(limits.shm_region_bytes)},
      {"max_metric_shapes", absl::StrCat(limits.max_metric_shapes)},
  });
  return absl::OkStatus();
}

absl::Status List(const Client& client, const std::string& prefix) {
  BLOCKGEMM_ASSIGN_OR_RETURN(const std::vector<WeightInfo> weights, client.List(prefix));
  Table table = {{"NAME", "FORMAT", "SHAPE", "ACTIVATION", "BIAS", "SIZE", "VERSION"}};
  for (const WeightInfo& weight : weights) {
    table.push_back({weight.name, FormatText(weight.shape), ShapeText(weight.shape),
                     ToString(weight.activation.recipe), weight.has_bias ? "yes" : "no",
                     ByteText(weight.device_bytes), weight.version});
  }
  Print(table);
  return absl::OkStatus();
}

absl::Status Delete(const Client& client, const std::vector<std::string>& names) {
  // A mistyped name stops the command before anything is gone.
  for (const std::string& name : names) BLOCKGEMM_RETURN_IF_ERROR(client.Get(name).status());
  for (const std::string& name : names) {
    BLOCKGEMM_RETURN_IF_ERROR(client.Delete(name));
    absl::PrintF("Deleted %s\n", name);
  }
  return absl::OkStatus();
}

}  // namespace blockgemm::cli
