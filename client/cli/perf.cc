#include "client/cli/perf.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <random>
#include <utility>
#include <variant>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/errors.h"
#include "base/status.h"
#include "client/cli/interrupt.h"
#include "client/cli/terminal.h"
#include "kernels/formats/codec.h"
#include "kernels/formats/quantize.h"
#include "kernels/reference/reference.h"
#include "kernels/source.h"
#include "kernels/weights/made_up.h"
#include "proto/process.h"
#include "proto/wire/work.h"

namespace blockgemm::cli {
namespace {

constexpr int kReferenceElements = 32;

// The weight under load. Only of a made-up one are the values known.
struct Target {
  WeightInfo info;
  std::optional<reference::Matrices> matrices;
};

absl::StatusOr<Target> UploadMadeUp(const Client& client, const std::string& name,
                                    const WeightShape& shape) {
  BLOCKGEMM_ASSIGN_OR_RETURN(WeightSpec spec, ResolveWeightSpec({.shape = shape}));
  const MadeUpSource source(std::move(spec));
  BLOCKGEMM_ASSIGN_OR_RETURN(
      const auto uploader,
      client.BeginUpload({.name = name,
                          .weight = QuantizedTensor{.format = shape.format,
                                                    .element = shape.element,
                                                    .shape = {shape.l, shape.n, shape.k},
                                                    .scale_groups = shape.scale_groups}}));
  int64_t codes_sent = 0;
  int64_t scales_sent = 0;
  const auto send = [&uploader](UploadPart part, int64_t& sent, Bytes bytes) {
    return uploader->Write(part, std::exchange(sent, sent + std::ssize(bytes)), bytes);
  };
  BLOCKGEMM_RETURN_IF_ERROR(ForEachSlab(source, 1, [&](const WeightSlab& slab, int /*thread*/) {
    BLOCKGEMM_RETURN_IF_ERROR(send(UploadPart::kData, codes_sent, slab.codes));
    return send(UploadPart::kScales, scales_sent, slab.scales);
  }));
  Target target;
  BLOCKGEMM_ASSIGN_OR_RETURN(target.matrices, reference::Matrices::Read(source));
  const auto named = DeferInterrupts();  // The weight must not appear after it has been deleted.
  BLOCKGEMM_ASSIGN_OR_RETURN(target.info, uploader->Finish());
  return target;
}

absl::StatusOr<Target> FindTarget(const Client& client, const TacticQuery& query,
                                  const std::string& made_up_name) {
  if (const auto* shape = std::get_if<WeightShape>(&query.weight)) {
    return UploadMadeUp(client, made_up_name, *shape);
  }
  BLOCKGEMM_ASSIGN_OR_RETURN(WeightInfo info, client.Get(std::get<std::string>(query.weight)));
  return Target{std::move(info)};
}

absl::Status CheckAgainstReference(const Probe& probe, const reference::Matrices& weight,
                                   std::mt19937_64& random) {
  const GemmRequest& request = probe.request;
  const Tensor& y = probe.expected.y;
  BLOCKGEMM_ASSIGN_OR_RETURN(const Activation activation,
                             ResolveCallActivation(weight.spec(), request.activation));
  const std::vector<int32_t> groups(request.group_rows.begin(), request.group_rows.end());
  const reference::Product product(weight, {.activation = activation},
                                   {.m = y.shape[0], .x = probe.x.data()}, groups);
  for (int i = 0; i < kReferenceElements; ++i) {
    const auto row = static_cast<int64_t>(random() % y.shape[0]);
    const auto column = static_cast<int64_t>(random() % y.shape[1]);
    float actual = 0;
    DecodeDense(y.type, y.data.data(), row * y.shape[1] + column, {&actual, 1});
    const reference::Expected expected = product.At(row, column);
    if (!reference::Accepts(expected, AccuracyClass::kNarrow, y.type, actual)) {
      return absl::DataLossError(absl::StrFormat("Y[%d, %d] is %g; the float64 reference has %g",
                                                 row, column, actual, expected.value));
    }
  }
  return absl::OkStatus();
}

// Under load a call must give the bits that it gives here, alone.
absl::Status MakeProbe(const Client& client, const Target& target, const TacticQuery& query,
                       std::mt19937_64& random, Probe& probe) {
  const WeightShape& shape = target.info.shape;
  std::normal_distribution<float> normal;
  probe.x.resize(query.m * shape.k);
  for (uint16_t& value : probe.x) value = EncodeBf16(normal(random));
  probe.request = {.weight = target.info.name,
                   .x = Tensor{DType::kBf16, {query.m, shape.k}, BytesOf(probe.x)},
                   .activation = query.activation,
                   .accumulation = query.accumulation};
  for (int64_t i = 0; i < shape.l && shape.l > 1; ++i) {
    probe.request.group_rows.push_back((query.m + i) / shape.l);
  }
  BLOCKGEMM_ASSIGN_OR_RETURN(probe.expected, client.Gemm(probe.request));
  if (!target.matrices) return absl::OkStatus();
  return CheckAgainstReference(probe, *target.matrices, random);
}

using Columns = std::vector<std::pair<std::string, std::string>>;

Columns Summarize(const WeightShape& shape, int64_t m, const LoadShape& load, LoadResult& result) {
  std::vector<Sample>& samples = result.samples;
  const auto ranked = [&samples](double fraction, const auto& of) -> absl::Duration {
    const auto rank = std::llround(std::ceil(fraction * static_cast<double>(samples.size()))) - 1;
    std::ranges::nth_element(samples, samples.begin() + rank, {}, of);
    return std::invoke(of, samples[rank]);
  };
  const auto percentile = [&ranked](double fraction, const auto& of) {
    return absl::StrFormat("%.1f", absl::ToDoubleMicroseconds(ranked(fraction, of)));
  };
  const auto stage = [&percentile](absl::Duration Timings::*member) {
    return percentile(0.5, [member](const Sample& sample) { return sample.server.*member; });
  };
  const auto calls = static_cast<double>(samples.size());
  double merged = 0;
  for (const Sample& sample : samples) merged += sample.merged_calls;
  // Merged calls read the weight once between them, but each has its own arithmetic.
  const double launch =
      absl::ToDoubleSeconds(ranked(0.5, [](const Sample& sample) { return sample.server.device; }));
  const double share = absl::ToDoubleSeconds(
      ranked(0.5, [](const Sample& sample) { return sample.server.device / sample.merged_calls; }));
  return {
      {"format", FormatText(shape)},
      {"m", absl::StrCat(m)},
      {"n", absl::StrCat(shape.n)},
      {"k", absl::StrCat(shape.k)},
      {"l", absl::StrCat(shape.l)},
      {"transport", load.transport},
      {"clients", absl::StrCat(load.clients)},
      {"depth", absl::StrCat(load.depth)},
      {"calls", absl::StrCat(samples.size())},
      {"calls_per_s", absl::StrFormat("%.0f", calls / absl::ToDoubleSeconds(result.elapsed))},
      {"p50_us", percentile(0.5, &Sample::latency)},
      {"p99_us", percentile(0.99, &Sample::latency)},
      {"queue_us", stage(&Timings::queue)},
      {"copy_in_us", stage(&Timings::copy_in)},
      {"device_us", stage(&Timings::device)},
      {"copy_out_us", stage(&Timings::copy_out)},
      {"server_us", stage(&Timings::total)},
      {"merged", absl::StrFormat("%.1f", merged / calls)},
      {"refused", absl::StrCat(result.refused)},
      {"checked", absl::StrCat(result.checked)},
      {"device_gb_per_s", FigureText(WeightBytesOf(shape, std::min(shape.l, m)) / launch / 1e9)},
      {"device_tflop_per_s", FigureText(OperationsOf(shape, m) / share / 1e12)},
  };
}

absl::StatusOr<Columns> Measure(const Client& client, const PerfFlags& flags, const Target& target,
                                const TacticQuery& query) {
  std::mt19937_64 random(query.m);
  std::vector<ClientProbes> probes(flags.load.clients);
  for (ClientProbes& own : probes) {
    for (Probe& probe : own) {
      BLOCKGEMM_RETURN_IF_ERROR(MakeProbe(client, target, query, random, probe));
    }
  }
  BLOCKGEMM_ASSIGN_OR_RETURN(LoadResult result, RunLoad(flags.server, flags.load, probes));
  if (result.wrong > 0) {
    return absl::DataLossError(
        absl::StrFormat("%d of %d checked answers differ from the same call's answer alone",
                        result.wrong, result.checked));
  }
  if (result.samples.empty()) {
    return absl::UnavailableError(absl::StrFormat(
        "no call was answered in %g seconds; %d were refused", flags.load.seconds, result.refused));
  }
  return Summarize(target.info.shape, query.m, flags.load, result);
}

// The terminal gets a column for each run, and the file a line.
absl::Status Report(const std::vector<Columns>& runs, const std::string& csv_path) {
  Table table;
  std::vector<std::vector<std::string>> lines(1);
  for (const auto& [name, value] : runs.front()) {
    table.push_back({name});
    lines.front().push_back(name);
  }
  for (const Columns& run : runs) {
    lines.emplace_back();
    for (size_t i = 0; i < run.size(); ++i) {
      table[i].push_back(run[i].second);
      lines.back().push_back(run[i].second);
    }
  }
  Print(table);
  if (csv_path.empty()) return absl::OkStatus();
  std::string csv;
  for (const auto& line : lines) absl::StrAppend(&csv, absl::StrJoin(line, ","), "\n");
  return WriteFile(csv_path, {BytesOf(csv)});
}

absl::Status CheckFlags(const PerfFlags& flags) {
  const LoadShape& load = flags.load;
  if (load.depth > 1 && (load.transport != "stream" || load.rate > 0)) {
    return Invalid("--depth: is %d; more than 1 needs --transport stream and no --rate",
                   load.depth);
  }
  for (const int64_t m : flags.problem.m) {
    if (m < 1 || m > kMaxM) return Invalid("--m: is %d; it must lie from 1 to %d", m, kMaxM);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Perf(const Client& client, const PerfFlags& flags) {
  TuneProcessForCalls();
  BLOCKGEMM_RETURN_IF_ERROR(CheckFlags(flags));
  BLOCKGEMM_ASSIGN_OR_RETURN(TacticQuery query, QueryOf(flags.problem, 1));
  const std::string made_up_name = absl::StrFormat("blockgemm-perf/%08x", std::random_device()());
  const bool made_up = std::holds_alternative<WeightShape>(query.weight);
  // Also after an upload that failed, since some replicas may have taken it.
  const auto tidy = [&] {
    if (made_up) client.Delete(made_up_name).IgnoreError();
  };
  const OnInterrupt on_interrupt(tidy);
  const absl::Cleanup on_return = tidy;
  BLOCKGEMM_ASSIGN_OR_RETURN(const Target target, FindTarget(client, query, made_up_name));
  std::vector<Columns> runs;
  for (const int64_t m : flags.problem.m) {
    if (m * target.info.shape.k > INT32_MAX / SizeOf(DType::kBf16)) {
      return Invalid("--m: is %d; no message can hold such an X", m);
    }
    query.m = m;
    BLOCKGEMM_ASSIGN_OR_RETURN(runs.emplace_back(), Measure(client, flags, target, query));
  }
  return Report(runs, flags.csv_path);
}

}  // namespace blockgemm::cli
