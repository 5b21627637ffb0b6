#include <algorithm>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status.h"
#include "client/checkpoint/upload.h"
#include "client/cli/commands.h"
#include "client/cli/load/servers.h"
#include "client/cli/terminal.h"
#include "client/cpp/spread.h"
#include "kernels/formats/names.h"

namespace blockgemm::cli {
namespace {

using checkpoint::Checkpoint;
using checkpoint::Layer;
using checkpoint::Plan;

absl::Status Send(const std::vector<PlannedWeight>& weights, const LoadFlags& flags,
                  absl::Span<const checkpoint::MappedFile> sources) {
  if (flags.dry_run) return absl::OkStatus();
  return LoadServers(flags, weights, sources);
}

Layer PieceOf(const Layer& layer, const core::Piece& piece) {
  Layer part = layer;
  part.name = piece.name;
  part.shape.l = piece.count;
  const auto first = layer.matrices.begin() + piece.first;
  part.matrices = std::vector(first, first + piece.count);
  part.activation.input_scale =
      blockgemm::PieceOf(layer.activation.input_scale, layer.shape.l, piece);
  return part;
}

// It borrows the layer, which is cut only while it is being sent.
PlannedWeight PlanOf(const Layer& layer, bool batch_invariant) {
  const auto pending = [&layer, batch_invariant](const core::Piece& piece) {
    const auto send = [&layer, batch_invariant, piece](checkpoint::BeginUpload begin,
                                                       auto on_sent) {
      return Upload(begin, PieceOf(layer, piece), batch_invariant, on_sent);
    };
    const Layer part = PieceOf(layer, piece);
    return PendingWeight(part.name, UploadBytes(part), CodeBytes(part.shape), send);
  };
  return {layer.name, layer.shape.l, pending};
}

// It borrows the request.
PlannedWeight PlanOf(const UploadRequest& request) {
  const int64_t matrices = MatricesOf(request);
  const auto pending = [&request, matrices](const core::Piece& piece) {
    const auto send = [&request, piece](checkpoint::BeginUpload begin,
                                        auto /*on_sent*/) -> absl::StatusOr<WeightInfo> {
      BLOCKGEMM_ASSIGN_OR_RETURN(const UploadRequest part, blockgemm::PieceOf(request, piece));
      BLOCKGEMM_ASSIGN_OR_RETURN(const auto uploader, begin(part));
      return uploader->Finish();
    };
    const auto share = [&](Bytes all) {
      return piece.count == matrices ? std::ssize(all) : std::ssize(all) / matrices * piece.count;
    };
    const auto [codes, scales, bias] = PartsOf(request);
    return PendingWeight(piece.name, share(codes) + share(scales), share(codes), send);
  };
  return {request.name, matrices, pending};
}

// A name from a file must not steer the terminal, or pass for a line of ours.
std::string Printable(std::string_view text) {
  std::string printable;
  for (const char c : text) {
    if (absl::ascii_iscntrl(c)) {
      absl::StrAppendFormat(&printable, "\\x%02x", static_cast<int>(c));
    } else {
      printable += c;
    }
  }
  return printable;
}

void PrintLayers(const std::vector<Layer>& layers, bool batch_invariant) {
  Table table = {{"NAME", "FORMAT", "SHAPE", "ACTIVATION", "FROM"}};
  for (const Layer& layer : layers) {
    const auto activation = ResolveWeightActivation(layer.shape, batch_invariant, layer.activation);
    table.push_back({layer.name, FormatText(layer.shape), ShapeText(layer.shape),
                     ToString(activation.value().recipe), layer.dense ? "dense" : "quantized"});
  }
  Print(table);
}

// "layers.*.norm" for "layers.3.norm", so that a whole model's worth takes one line.
std::string WithoutNumbers(const std::string& name) {
  std::vector<std::string> parts = absl::StrSplit(name, '.');
  for (std::string& part : parts) {
    if (!part.empty() && std::ranges::all_of(part, absl::ascii_isdigit)) part = "*";
  }
  return absl::StrJoin(parts, ".");
}

void PrintSkipped(const std::vector<checkpoint::Skipped>& skipped) {
  std::map<std::string, std::map<std::string, std::vector<std::string_view>>> by_reason;
  for (const auto& [name, reason] : skipped)
    by_reason[reason][WithoutNumbers(name)].push_back(name);
  for (const auto& [reason, groups] : by_reason) {
    absl::PrintF("Skipped, %s:\n", reason);
    for (const auto& [pattern, names] : groups) {
      if (names.size() == 1) {
        absl::PrintF("  %s\n", Printable(names[0]));
      } else {
        absl::PrintF("  %s (%d)\n", Printable(pattern), names.size());
      }
    }
  }
}

void PrintTotal(const LoadFlags& flags, size_t weights, int64_t bytes, absl::Duration elapsed) {
  const std::string total =
      absl::StrFormat("%d weight%s, %s", weights, weights == 1 ? "" : "s", ByteText(bytes));
  const double seconds = absl::ToDoubleSeconds(elapsed);
  if (flags.dry_run) {
    absl::PrintF("Would load %s\n", total);
  } else {
    absl::PrintF("Loaded %s in %.2f s (%.2f GB/s)\n", total, seconds,
                 static_cast<double>(bytes) / seconds / 1e9);
  }
}

absl::Status LoadLayers(Checkpoint& source, const LoadFlags& flags) {
  checkpoint::PlanOptions options = flags.plan;
  options.format = flags.quantized.format;
  options.element = flags.quantized.element;
  options.scale_groups = flags.quantized.scale_groups;
  if (options.scale_groups != ScaleGroups{} && options.format != Format::kInt4) {
    return Invalid("--group-size, --scale-dtype and --zero-points need --format int4");
  }
  options.scale_layout = flags.quantized.scale_layout;
  if (flags.activation.given()) {
    BLOCKGEMM_ASSIGN_OR_RETURN(options.activation, flags.activation.Request());
  }
  BLOCKGEMM_ASSIGN_OR_RETURN(const Plan plan, MakePlan(source, options));
  if (plan.layers.empty()) {
    PrintSkipped(plan.skipped);
    return Invalid("nothing to load from %s%s", flags.path,
                   options.format ? "" : "; dense weights need --format, such as --format mxfp4");
  }

  int64_t bytes = 0;
  std::vector<PlannedWeight> weights;
  for (const Layer& layer : plan.layers) {
    weights.push_back(PlanOf(layer, options.batch_invariant));
    bytes += UploadBytes(layer);
  }
  const absl::Time start = absl::Now();
  BLOCKGEMM_RETURN_IF_ERROR(Send(weights, flags, source.files));
  const absl::Duration elapsed = absl::Now() - start;
  PrintLayers(plan.layers, options.batch_invariant);
  PrintSkipped(plan.skipped);
  for (const std::string& note : plan.notes)
    absl::PrintF("Not carried over: %s\n", Printable(note));
  PrintTotal(flags, plan.layers.size(), bytes, elapsed);
  return absl::OkStatus();
}

// A .npy file of codes says nothing of itself, so it goes to the server as the flags describe it.
absl::Status LoadCodes(const std::string& name, const LoadFlags& flags) {
  NpyFiles files;
  BLOCKGEMM_ASSIGN_OR_RETURN(QuantizedTensor weight,
                             files.Quantized(flags.path, flags.quantized, /*is_weight=*/true));
  weight.segment_rows = flags.segment_rows;
  UploadRequest request{
      .name = name, .weight = weight, .batch_invariant = flags.plan.batch_invariant};
  BLOCKGEMM_ASSIGN_OR_RETURN(request.activation, flags.activation.Request());
  if (!flags.activation.given())
    request.activation.none = true;  // As for any file without a config.
  if (!flags.bias_path.empty()) {
    BLOCKGEMM_ASSIGN_OR_RETURN(request.bias, files.Dense(flags.bias_path));
  }
  const absl::Time start = absl::Now();
  const int64_t bytes = std::ssize(weight.data) + std::ssize(weight.scales);
  BLOCKGEMM_RETURN_IF_ERROR(Send({PlanOf(request)}, flags, files.files()));
  Print({{"NAME", "FORMAT", "SHAPE"},
         {name, std::string(NameOf(weight.format)), absl::StrJoin(weight.shape, "x")}});
  PrintTotal(flags, 1, bytes, absl::Now() - start);
  return absl::OkStatus();
}

// Only a model can be spread, so it takes the name of its folder or file if it has no other.
std::string ModelNamedFor(const std::filesystem::path& path) {
  const std::filesystem::path found = std::filesystem::weakly_canonical(path);
  std::string name = std::filesystem::is_directory(found) ? found.filename() : found.stem();
  std::ranges::replace_if(
      name, [](char c) { return !absl::ascii_isalnum(c) && c != '.' && c != '-'; }, '_');
  return name;
}

absl::Status LoadPath(LoadFlags flags) {
  BLOCKGEMM_ASSIGN_OR_RETURN(Checkpoint source, checkpoint::Open(flags.path));
  if (flags.server.copies > 0 && flags.model.empty()) {
    flags.model = flags.plan.prefix + (flags.name.empty() ? ModelNamedFor(flags.path) : flags.name);
  }
  const bool is_npy = source.container == checkpoint::Container::kNpy;
  QuantizedFlags npy_flags = flags.quantized;
  if (!is_npy) npy_flags.scale_layout.reset();
  const bool describes_codes = npy_flags.describes_codes() || !flags.segment_rows.empty();
  if (!is_npy) {
    if (describes_codes || !flags.name.empty() || !flags.bias_path.empty()) {
      return Invalid("--name, --bias and the flags that describe codes are for .npy files only");
    }
    return LoadLayers(source, flags);
  }

  if (!flags.name.empty()) source.stem = flags.name;
  if (describes_codes || !IsDense(source.tensors.at("weight").type)) {
    return LoadCodes(flags.plan.prefix + source.stem, flags);
  }
  NpyFiles files;
  if (!flags.bias_path.empty()) {
    BLOCKGEMM_ASSIGN_OR_RETURN(source.tensors["bias"], files.Open(flags.bias_path));
  }
  return LoadLayers(source, flags);
}

}  // namespace

absl::Status Load(const LoadFlags& flags) {
  const absl::Status status = LoadPath(flags);  // Its message may quote the files.
  return {status.code(), Printable(std::string(status.message()))};
}

}  // namespace blockgemm::cli
