#include "client/checkpoint/producers/config.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/errors.h"
#include "base/status.h"

namespace blockgemm::checkpoint {
namespace {

// A bound on the work per layer. Real configs have a handful.
constexpr size_t kMaxSchemes = 256;

bool AddPattern(const Settings& place, const std::string& pattern, PatternSet& set) {
  const absl::Status status = set.Add(pattern);
  if (!status.ok()) place.Refuse(absl::StrFormat("is unusable: %s", status.message()));
  return status.ok();
}

bool Agree(const Q& a, const Q& b) { return a == b || (a.is_static() && b.is_static()); }

}  // namespace

Config::Rule Config::MakeRule(Rank rank, size_t length, const Scheme& scheme) {
  const size_t number = std::ranges::find(schemes_, scheme) - schemes_.begin();
  if (number == schemes_.size()) schemes_.push_back(scheme);
  return {rank, length, number, files_.size() - 1};
}

void Config::Assign(const Settings& place, const std::string& pattern, const Scheme& scheme) {
  if (schemes_.size() > kMaxSchemes) {
    place.Refuse(absl::StrFormat("is past the limit of %d different schemes", kMaxSchemes));
  } else if (AddPattern(place, pattern, targets_)) {
    const bool is_name = pattern.find_first_of(":*?[") == std::string::npos;
    targeted_.push_back(is_name ? MakeRule(Rank::kName, pattern.size(), scheme)
                                : MakeRule(Rank::kPattern, 0, scheme));
  }
}

void Config::AssignDefault(const Scheme& scheme) {
  if (defaults_.size() < kMaxSchemes) defaults_.push_back(MakeRule(Rank::kDefault, 0, scheme));
}

void Config::Ignore(const Settings& place, const std::string& pattern) {
  AddPattern(place, pattern, ignored_);
}

// The first of the rules, unless another file contradicts it.
absl::StatusOr<Scheme> Config::Choose(const std::vector<Rule>& rules) const {
  const Rule& first = rules.front();
  Scheme scheme = schemes_[first.scheme];
  size_t file = first.file;
  for (const Rule& rule : rules) {
    if (rule.rank != first.rank || std::exchange(file, rule.file) == rule.file) continue;
    const Scheme& other = schemes_[rule.scheme];
    if (!other.foreign.empty()) return other;
    if (scheme.foreign.empty() && other.int4 != scheme.int4) {
      return Invalid("%s and %s disagree on how its codes are packed; remove the one that is wrong",
                     files_[first.file], files_[rule.file]);
    }
    if (Agree(schemes_[first.scheme].q, other.q)) continue;
    scheme.q = Q::Unknown(absl::StrFormat("%s and %s disagree on how its activations are quantized",
                                          files_[first.file], files_[rule.file]));
  }
  return scheme;
}

absl::StatusOr<Scheme> Config::SchemeOf(const std::string& layer,
                                        absl::FunctionRef<bool(const Scheme&)> fits) const {
  if (schemes_.empty()) return Scheme{};
  BLOCKGEMM_ASSIGN_OR_RETURN(const std::vector<size_t> matching, targets_.Matching(layer));
  std::vector<Rule> rules = defaults_;
  for (const size_t number : matching) rules.push_back(targeted_[number]);
  std::ranges::stable_sort(rules, [](const Rule& a, const Rule& b) {
    return a.rank != b.rank ? a.rank < b.rank : a.length > b.length;
  });
  std::vector<Rule> fitting;
  std::ranges::copy_if(rules, std::back_inserter(fitting),
                       [&](const Rule& rule) { return fits(schemes_[rule.scheme]); });
  if (!fitting.empty()) return Choose(fitting);

  // The config may know the layer by its class, or by the name that it has in memory.
  const auto describes = [&](const Scheme& scheme) { return scheme.bits != 0 && fits(scheme); };
  if (std::ranges::count_if(schemes_, describes) == 1) {
    return *std::ranges::find_if(schemes_, describes);
  }
  if (!rules.empty()) return Choose(rules);
  return Scheme{.q = Q::Unknown("the config does not say how its activations are quantized")};
}

}  // namespace blockgemm::checkpoint
