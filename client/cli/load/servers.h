// Brings a set of weights to every server behind an address, and says what each holds if it cannot.
#pragma once

#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "client/checkpoint/readers/mapped_file.h"
#include "client/cli/commands.h"
#include "client/cli/load/pending_weight.h"

namespace blockgemm::cli {

// Changes no server unless all of them answer at the start. Without a model each is then loaded by
// itself, so that one that fails leaves the others whole. With one, none commits until all have
// staged it. It fails if one of `sources`, the files behind the weights, has changed meanwhile.
absl::Status LoadServers(const LoadFlags& flags, const std::vector<PlannedWeight>& weights,
                         absl::Span<const checkpoint::MappedFile> sources);

}  // namespace blockgemm::cli
