// What a checkpoint's config files and headers say that its tensors cannot.
#pragma once

#include <cstddef>
#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/checkpoint/producers/pattern.h"
#include "client/checkpoint/producers/scheme.h"
#include "client/checkpoint/readers/checkpoint.h"
#include "client/checkpoint/readers/settings.h"

namespace blockgemm::checkpoint {

// Evidence of which way round tensors are stored. Sizes are 0 where the config has none.
struct Architecture {
  std::vector<std::string> model_types;  // The model's own, then that of its language model.
  int64_t hidden_size = 0;
  int64_t intermediate_size = 0;  // Only if no other tower has sizes of its own.
  int64_t experts = 0;
};

// Producers fill it in; the planner asks it about each layer.
class Config {
 public:
  // A name outranks a pattern, and a pattern a default. Among equals the first one given wins.
  void Assign(const Settings& place, const std::string& pattern, const Scheme& scheme);
  void AssignDefault(const Scheme& scheme);
  // For layers that the producer chose to leave dense.
  void Ignore(const Settings& place, const std::string& pattern);
  // Reports something that is understood and not carried over, such as a KV cache's scheme.
  void Note(const std::string& text) { notes_.insert(text); }
  // Names the file that the calls above are about, from now on.
  void BeginFile(const std::string& name) { files_.push_back(name); }

  // Models mix formats and a config's names are not always its tensors', so only those schemes
  // count that `fits` the layer's tensors, as long as there is one.
  absl::StatusOr<Scheme> SchemeOf(const std::string& layer,
                                  absl::FunctionRef<bool(const Scheme&)> fits) const;
  const PatternSet& ignored() const { return ignored_; }
  const std::set<std::string>& notes() const { return notes_; }

  Architecture architecture;
  bool nvfp4_may_be_swizzled = false;
  // GPTQModel takes one from a whole word of zero points at once, which adding undoes. Others
  // leave a zero point of 0 in a state that their readers disagree on.
  bool zero_points_may_borrow = false;

 private:
  enum class Rank : uint8_t { kName, kPattern, kDefault };

  struct Rule {
    Rank rank;
    size_t length;  // Of a name. A longer one is nearer to the layer.
    size_t scheme;  // In `schemes_`.
    size_t file;    // In `files_`.
  };

  Rule MakeRule(Rank rank, size_t length, const Scheme& scheme);
  absl::StatusOr<Scheme> Choose(const std::vector<Rule>& rules) const;

  std::vector<Scheme> schemes_;  // Without repeats.
  std::vector<std::string> files_;
  PatternSet targets_;
  std::vector<Rule> targeted_;  // One for each of `targets_`.
  std::vector<Rule> defaults_;
  PatternSet ignored_;
  std::set<std::string> notes_;
};

// Refuses a key that no producer accounts for, unless `harmless` matches its dotted path.
absl::StatusOr<Config> ReadConfig(const Checkpoint& checkpoint, const PatternSet& harmless);

}  // namespace blockgemm::checkpoint
