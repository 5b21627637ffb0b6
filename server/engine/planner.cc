#include "server/engine/planner.h"

#include <filesystem>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/status.h"
#include "kernels/version.h"

namespace blockgemm::server {
namespace {

// Callers choose m, so the cache needs a bound. Starting over costs each problem one choice.
constexpr size_t kMaxPlans = 16384;

}  // namespace

std::string BuildName() { return absl::StrFormat("%s+%s", Version(), BuildId()); }

Planner::Planner(const Backend& backend, Metrics& metrics, std::string tuning_file)
    : backend_(backend),
      metrics_(metrics),
      tuning_file_(std::move(tuning_file)),
      tuned_(backend.device().model, BuildName()) {}

absl::StatusOr<std::vector<std::string>> Planner::LoadTuning() {
  if (tuning_file_.empty()) return std::vector<std::string>();
  if (std::error_code error; !std::filesystem::exists(tuning_file_, error) && !error) {
    return std::vector{absl::StrCat(tuning_file_, " does not exist; tuning will create it")};
  }
  return tuned_.Load(tuning_file_);
}

absl::StatusOr<Tactic> Planner::Choose(const Problem& problem, const TacticRequest& request) const {
  return ChooseTactic(backend_, problem, request, &tuned_);
}

absl::StatusOr<Planner::Plan> Planner::PlanFor(const Problem& problem,
                                               const TacticRequest& request) {
  Key key = {problem, std::string(request.name), request.batch_invariant, request.order};
  const absl::MutexLock lock(&mutex_);
  if (const auto found = plans_.find(key); found != plans_.end()) return found->second;

  Plan plan;
  BLOCKGEMM_ASSIGN_OR_RETURN(plan.tactic, Choose(problem, request));
  if (!request.order) plan.latency = &metrics_.Latency(problem.shape, problem.m);
  if (plans_.size() >= kMaxPlans) plans_.clear();
  plans_.emplace(std::move(key), plan);
  return plan;
}

absl::Status Planner::Keep(absl::Span<const Problem> problems, std::string_view tactic) {
  {
    const absl::MutexLock lock(&mutex_);
    for (const Problem& problem : problems) tuned_.Set(problem, tactic);
    plans_.clear();
  }
  if (tuning_file_.empty()) return absl::OkStatus();
  const absl::MutexLock lock(&saving_);
  const absl::Status saved = tuned_.Save(tuning_file_);
  if (saved.ok()) return saved;
  return absl::FailedPreconditionError(absl::StrCat(
      "the choice holds until the server stops, but was not saved: ", saved.message()));
}

}  // namespace blockgemm::server
