// ListTactics and Tune.
#pragma once

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "proto/messages.h"
#include "server/engine/engine.h"

namespace blockgemm::server {

absl::StatusOr<TacticList> ListTactics(Engine& engine, const TacticQuery& query);

// Times each valid tactic, taking the device for one launch at a time. A described weight is made
// up for the purpose. If `report` returns false, tuning ends and nothing is kept. `abandoned` ends
// the making of that weight likewise; it is called from any thread, but by one at a time.
absl::Status Tune(Engine& engine, const TacticQuery& query, bool keep,
                  absl::FunctionRef<bool(const TuneProgress&)> report,
                  absl::FunctionRef<bool()> abandoned);

}  // namespace blockgemm::server
