#include "kernels/tuning.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>
#include <sstream>

#include "absl/cleanup/cleanup.h"
#include "base/errors.h"
#include "base/file.h"
#include "base/status.h"
#include "kernels/activation.h"
#include "kernels/backend.h"
#include "kernels/formats/names.h"
#include "kernels/source.h"

namespace blockgemm {
namespace {

using Json = nlohmann::ordered_json;

int64_t Bucket(int64_t count) {
  return static_cast<int64_t>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(count, 1, kMaxM)));
}

template <typename Enum>
absl::StatusOr<Enum> ParseField(const Json& entry, const char* field) {
  return Parse<Enum>(field, entry.at(field).get<std::string>());
}

// What an entry is about, whatever the order of its fields.
nlohmann::json SubjectOf(const Json& entry) {
  nlohmann::json subject = entry;
  subject.erase("tactic");
  return subject;
}

// The file's document, with `newer`'s entries in place of those about the same things.
absl::StatusOr<std::string> Merge(const std::string& path, std::string_view file,
                                  std::string_view newer) try {
  Json document = Json::parse(file);
  auto& entries = document.at("entries").get_ref<Json::array_t&>();
  const auto added = Json::parse(newer).at("entries").get<Json::array_t>();
  std::set<nlohmann::json> subjects;
  for (const Json& entry : added) subjects.insert(SubjectOf(entry));
  std::erase_if(entries, [&](const Json& entry) { return subjects.contains(SubjectOf(entry)); });
  entries.insert(entries.end(), added.begin(), added.end());
  return document.dump(2) + "\n";
} catch (const Json::exception& error) {
  return Invalid("%s: not a table of tuned tactics: %s", path, error.what());
}

absl::StatusOr<std::string> ReadFile(const std::string& path) {
  const std::ifstream file(path);
  if (!file) return absl::ErrnoToStatus(errno, "cannot read " + path);
  std::ostringstream text;
  text << file.rdbuf();
  return text.str();
}

// Whether the problem has a tactic of this name, under any recipe.
bool Offers(const Backend& backend, Problem problem, std::string_view name) {
  if (!ResolveWeightSpec({.shape = problem.shape}).ok()) return false;
  return std::ranges::any_of(LegalRecipes(problem.shape.format), [&](const Recipe& recipe) {
    problem.recipe = recipe;
    return std::ranges::count(backend.Tactics(problem), name, &Tactic::name) > 0;
  });
}

}  // namespace

TuningTable::Key TuningTable::KeyOf(const Problem& problem) {
  const WeightShape& shape = problem.shape;
  return {shape.format,
          shape.element,
          ToString(shape.scale_groups),
          shape.l,
          shape.n,
          shape.k,
          problem.wide_scales,
          Bucket(problem.m),
          Bucket(problem.groups),
          ToString(problem.recipe),
          problem.accumulation};
}

void TuningTable::Set(const Problem& problem, std::string_view tactic) {
  const absl::MutexLock lock(&mutex_);
  tactics_[KeyOf(problem)] = tactic;
  ++revision_;
}

std::optional<std::string> TuningTable::Find(const Problem& problem) const {
  const absl::ReaderMutexLock lock(&mutex_);
  if (tactics_.empty()) return std::nullopt;
  const auto found = tactics_.find(KeyOf(problem));
  if (found == tactics_.end()) return std::nullopt;
  return found->second;
}

int64_t TuningTable::size() const {
  const absl::ReaderMutexLock lock(&mutex_);
  return std::ssize(tactics_);
}

int64_t TuningTable::revision() const {
  const absl::ReaderMutexLock lock(&mutex_);
  return revision_;
}

std::vector<std::string> TuningTable::Unusable(const Backend& backend) const {
  std::vector<std::string> warnings;
  const absl::ReaderMutexLock lock(&mutex_);
  for (const auto& [key, tactic] : tactics_) {
    const auto& [format, element, scale_groups, l, n, k, wide_scales, m, groups, recipe,
                 accumulation] = key;
    const WeightShape shape = {format, element, l,
                               n,      k,       ParseScaleGroups("", scale_groups).value()};
    const Problem problem = {
        .shape = shape, .wide_scales = wide_scales, .m = m, .accumulation = accumulation};
    if (Offers(backend, problem, tactic)) continue;
    warnings.push_back(absl::StrFormat(
        "ignored the tuned tactic \"%s\", which no %s weight of [%d, %d, %d] has on this device",
        tactic, NameOf(format), l, n, k));
  }
  return warnings;
}

std::string TuningTable::ToJson() const {
  Json entries = Json::array();
  const absl::ReaderMutexLock lock(&mutex_);
  for (const auto& [key, tactic] : tactics_) {
    const auto& [format, element, scale_groups, l, n, k, wide_scales, m, groups, recipe,
                 accumulation] = key;
    Json& entry = entries.emplace_back();
    entry["device"] = device_;
    entry["build"] = build_;
    entry["format"] = NameOf(format);
    entry["element"] = NameOf(element);
    if (format == Format::kInt4) entry["scale_groups"] = scale_groups;
    entry["l"] = l;
    entry["n"] = n;
    entry["k"] = k;
    entry["wide_scales"] = wide_scales;
    entry["m"] = m;
    entry["groups"] = groups;
    entry["activation"] = recipe;
    entry["accumulation"] = NameOf(accumulation);
    entry["tactic"] = tactic;
  }
  Json document;
  document["entries"] = std::move(entries);
  return document.dump(2) + "\n";
}

absl::StatusOr<std::vector<std::string>> TuningTable::AddJson(std::string_view json) {
  std::map<Key, std::string> added;
  std::map<std::pair<std::string, std::string>, int> ignored;
  try {
    const Json document = Json::parse(json);
    for (const Json& entry : document.at("entries").get_ref<const Json::array_t&>()) {
      const auto text = [&](const char* field) { return entry.at(field).get<std::string>(); };
      const auto number = [&](const char* field) { return entry.at(field).get<int64_t>(); };
      if (text("device") != device_ || text("build") != build_) {
        ++ignored[{text("device"), text("build")}];
        continue;
      }
      BLOCKGEMM_ASSIGN_OR_RETURN(const auto format, ParseField<Format>(entry, "format"));
      BLOCKGEMM_ASSIGN_OR_RETURN(const auto element, ParseField<Element>(entry, "element"));
      BLOCKGEMM_ASSIGN_OR_RETURN(const auto accumulation,
                                 ParseField<Accumulation>(entry, "accumulation"));
      BLOCKGEMM_ASSIGN_OR_RETURN(
          const ScaleGroups scale_groups,
          ParseScaleGroups("scale_groups", entry.value("scale_groups", ToString(ScaleGroups{}))));
      added[{format, element, ToString(scale_groups), number("l"), number("n"), number("k"),
             entry.at("wide_scales").get<bool>(), Bucket(number("m")), Bucket(number("groups")),
             text("activation"), accumulation}] = text("tactic");
    }
  } catch (const Json::exception& error) {
    return Invalid("not a table of tuned tactics: %s", error.what());
  }

  std::vector<std::string> warnings;
  warnings.reserve(ignored.size());
  for (const auto& [origin, count] : ignored) {
    warnings.push_back(absl::StrFormat(
        "ignored %d tuned entries made for device \"%s\", build %s; this is \"%s\", build %s",
        count, origin.first, origin.second, device_, build_));
  }
  const absl::MutexLock lock(&mutex_);
  for (auto& [key, tactic] : added) tactics_[key] = std::move(tactic);
  ++revision_;
  return warnings;
}

absl::Status TuningTable::Save(const std::string& path) const {
  const std::filesystem::path parent = std::filesystem::path(path).parent_path();
  const int folder =
      open(parent.empty() ? "." : parent.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder < 0) return absl::ErrnoToStatus(errno, "cannot write " + path);
  const absl::Cleanup close_folder = [folder] { close(folder); };
  // Servers that share the file take turns, on any file system that can lock a folder.
  flock(folder, LOCK_EX);

  absl::StatusOr<std::string> text = ReadFile(path);
  if (absl::IsNotFound(text.status())) {
    text = ToJson();
  } else if (text.ok()) {
    text = Merge(path, *text, ToJson());
  }
  BLOCKGEMM_RETURN_IF_ERROR(text.status());
  BLOCKGEMM_RETURN_IF_ERROR(
      ReplaceFile(path, {Bytes(reinterpret_cast<const uint8_t*>(text->data()), text->size())}));
  return fsync(folder) == 0 ? absl::OkStatus() : absl::ErrnoToStatus(errno, "cannot flush " + path);
}

absl::StatusOr<std::vector<std::string>> TuningTable::Load(const std::string& path) {
  BLOCKGEMM_ASSIGN_OR_RETURN(const std::string text, ReadFile(path));
  absl::StatusOr<std::vector<std::string>> warnings = AddJson(text);
  if (!warnings.ok()) return Invalid("%s: %s", path, warnings.status().message());
  return warnings;
}

}  // namespace blockgemm
