#include "client/checkpoint/pattern.h"

#include <fnmatch.h>

#include <algorithm>
#include <regex>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/checkpoint/errors.h"

namespace blockgemm::checkpoint {
namespace {

// std::regex recurses on both its inputs. It is here because configs use lookahead, unlike RE2.
constexpr size_t kMaxRegexBytes = 4096;
constexpr size_t kMaxMatchedBytes = 1024;

}  // namespace

absl::StatusOr<Pattern> Pattern::Parse(std::string_view text) {
  constexpr std::string_view kRegexPrefix = "re:";
  if (!text.starts_with(kRegexPrefix)) {
    if (text.starts_with('.')) text.remove_prefix(1);
    if (text.ends_with('.')) text.remove_suffix(1);
    return Pattern([glob = absl::StrFormat("*.%s.*", text)](const std::string& name) {
      return fnmatch(glob.c_str(), absl::StrCat(".", name, ".").c_str(), 0) == 0;
    });
  }
  text.remove_prefix(kRegexPrefix.size());
  if (text.size() > kMaxRegexBytes) {
    return Invalid("a regular expression of %d bytes; the limit is %d", text.size(),
                   kMaxRegexBytes);
  }
  try {
    return Pattern([regex = std::regex(std::string(text))](const std::string& name) {
      return name.size() <= kMaxMatchedBytes &&
             std::regex_search(name, regex, std::regex_constants::match_continuous);
    });
  } catch (const std::regex_error& error) {
    return Invalid("re:%s is not a regular expression: %s", text, error.what());
  }
}

bool AnyMatches(const std::vector<Pattern>& patterns, const std::string& name) {
  return std::ranges::any_of(patterns, [&](const Pattern& each) { return each.Matches(name); });
}

}  // namespace blockgemm::checkpoint
