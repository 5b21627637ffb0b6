// tactics and tune.
#include <algorithm>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status.h"
#include "client/checkpoint/readers/json.h"
#include "client/cli/commands.h"
#include "client/cli/terminal.h"
#include "kernels/formats/names.h"

namespace blockgemm::cli {
namespace {

using checkpoint::Json;

absl::StatusOr<Json::array_t> EntriesOf(std::string_view text) {
  BLOCKGEMM_ASSIGN_OR_RETURN(const Json json, checkpoint::ParseJsonObject(text));
  return checkpoint::CatchJsonErrors("the tuning file", [&]() -> absl::StatusOr<Json::array_t> {
    for (const Json& entry : json.at("entries")) entry.at("tactic");
    return json.at("entries").get<Json::array_t>();
  });
}

absl::StatusOr<Json::array_t> ReadEntries(const std::string& path) {
  if (std::error_code ignored; !std::filesystem::exists(path, ignored)) return Json::array_t();
  BLOCKGEMM_ASSIGN_OR_RETURN(const auto file, checkpoint::MappedFile::Open(path));
  auto entries = EntriesOf(file.bytes());
  BLOCKGEMM_RETURN_IF_ERROR(checkpoint::InFile(path, entries.status()));
  return entries;
}

// Replaces the entries for the same problem, and keeps all others, those of other devices too.
absl::Status Save(const std::string& path, std::string_view tuning_json, Json::array_t& entries) {
  const auto problem_of = [](Json entry) {
    entry.erase("tactic");
    return entry;
  };
  BLOCKGEMM_ASSIGN_OR_RETURN(const Json::array_t tuned, EntriesOf(tuning_json));
  for (const Json& entry : tuned) {
    std::erase_if(entries, [&](const Json& old) { return problem_of(old) == problem_of(entry); });
    entries.push_back(entry);
  }
  const std::string text = Json{{"entries", entries}}.dump(2) + "\n";
  return WriteFile(path, {BytesOf(text)});
}

absl::StatusOr<std::vector<TuneProgress>> Measure(const Client& client, const TacticQuery& query,
                                                  bool keep) {
  std::vector<TuneProgress> steps;
  ProgressBar bar;
  const auto on_progress = [&](const TuneProgress& step) {
    bar.Show(step.completed, step.total, absl::StrCat("M=", query.m, " ", step.tactic.name));
    steps.push_back(step);
  };
  BLOCKGEMM_RETURN_IF_ERROR(client.Tune(query, keep, on_progress).status());
  return steps;
}

}  // namespace

absl::StatusOr<TacticQuery> QueryOf(const ProblemFlags& flags, int64_t m) {
  TacticQuery query{.weight = flags.weight, .m = m, .accumulation = flags.accumulation};
  BLOCKGEMM_ASSIGN_OR_RETURN(query.activation, flags.activation.Request());
  const std::vector<int64_t>& shape = flags.shape;
  const bool describes =
      flags.format || flags.element || flags.scale_groups != ScaleGroups{} || !shape.empty();
  if (!flags.weight.empty() && !describes) return query;
  if (!flags.weight.empty() || !flags.format || (shape.size() != 2 && shape.size() != 3)) {
    return Invalid("either name a weight, or describe one with --format and --shape [L,]N,K");
  }
  query.weight = WeightShape{.format = *flags.format,
                             .element = flags.element.value_or(InfoOf(*flags.format).element),
                             .l = shape.size() == 3 ? shape[0] : 1,
                             .n = shape[shape.size() - 2],
                             .k = shape.back(),
                             .scale_groups = flags.scale_groups};
  return query;
}

absl::Status Tactics(const Client& client, const ProblemFlags& flags) {
  Table table = {{"M", "TACTIC", "CLASS", "ORDER", "WORKSPACE", ""}};
  for (const int64_t m : flags.m) {
    BLOCKGEMM_ASSIGN_OR_RETURN(const TacticQuery query, QueryOf(flags, m));
    BLOCKGEMM_ASSIGN_OR_RETURN(const TacticList list, client.ListTactics(query));
    for (const TacticInfo& tactic : list.tactics) {
      table.push_back({absl::StrCat(m), tactic.name, std::string(NameOf(tactic.accuracy)),
                       absl::StrCat(tactic.order), ByteText(tactic.workspace_bytes),
                       tactic.name == list.chosen ? "chosen" : ""});
    }
  }
  Print(table);
  return absl::OkStatus();
}

absl::Status Tune(const Client& client, const TuneFlags& flags) {
  Json::array_t entries;
  if (!flags.save_path.empty()) {
    BLOCKGEMM_ASSIGN_OR_RETURN(entries, ReadEntries(flags.save_path));
  }
  for (const int64_t m : flags.problem.m) {
    BLOCKGEMM_ASSIGN_OR_RETURN(const TacticQuery query, QueryOf(flags.problem, m));
    BLOCKGEMM_ASSIGN_OR_RETURN(auto steps, Measure(client, query, flags.keep));
    if (steps.empty()) continue;
    const TuneProgress last = steps.back();
    std::ranges::sort(steps, {}, &TuneProgress::time);
    Table table = {{"M", "TACTIC", "MICROSECONDS", "GB/s", "TFLOP/s", ""}};
    for (const TuneProgress& step : steps) {
      const auto rate = [&step](double amount) {
        return amount > 0 ? FigureText(amount / absl::ToDoubleSeconds(step.time)) : "-";
      };
      table.push_back({absl::StrCat(m), step.tactic.name,
                       absl::StrFormat("%.2f", absl::ToDoubleMicroseconds(step.time)),
                       rate(step.weight_bytes / 1e9), rate(step.operations / 1e12),
                       step.tactic.name == last.best ? "best" : ""});
    }
    Print(table);
    if (!flags.save_path.empty()) {
      BLOCKGEMM_RETURN_IF_ERROR(Save(flags.save_path, last.tuning_json, entries));
    }
  }
  return absl::OkStatus();
}

}  // namespace blockgemm::cli
