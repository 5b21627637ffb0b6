#include "tests/kernels/conformance/harness.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/parallel.h"
#include "kernels/formats/names.h"
#include "kernels/formats/quantize.h"
#include "kernels/tactics.h"
#include "tests/support/status.h"

namespace blockgemm::test {
namespace {

constexpr int64_t kGuardBytes = 256;
constexpr uint8_t kPoison = 0x7B;  // Huge and finite in every output type, so unlike a NaN row.
constexpr int kFailuresShownPerTest = 6;
constexpr int kElementsShown = 3;
// Past this, skipping the promotion to float32 may cost more than the narrow class allows.
constexpr int64_t kLongestFastSum = 1024;

// By device and format, then by tactic.
std::map<std::string, std::map<std::string, int>>& Failures() {
  static std::map<std::string, std::map<std::string, int>> failures;
  return failures;
}

// Lists the first few elements for which `is_right` does not hold; empty if there are none.
template <typename IsRight, typename Wanted>
std::string WrongElements(const Output& actual, int64_t n, IsRight is_right, Wanted wanted) {
  std::string examples;
  int64_t wrong = 0;
  int64_t last = 0;
  for (int64_t i = 0; i < std::ssize(actual); ++i) {
    if (is_right(i)) continue;
    last = i;
    if (++wrong > kElementsShown) continue;
    absl::StrAppendFormat(&examples, " [%d,%d]=%.9g, not %.9g;", i / n, i % n, actual[i],
                          wanted(i));
  }
  if (wrong == 0) return "";
  return absl::StrFormat("%d of %d wrong:%s last at [%d,%d]", wrong, actual.size(), examples,
                         last / n, last % n);
}

float RoundTo(DType type, double value) {
  const auto single = static_cast<float>(value);
  if (type == DType::kBf16) return DecodeBf16(EncodeBf16(single));
  return type == DType::kF16 ? DecodeF16(EncodeF16(single)) : single;
}

bool Meets(Demand demand, const reference::Expected& expected, AccuracyClass accuracy, DType y_type,
           float actual) {
  if (demand == Demand::kBounds || demand == Demand::kFrobenius || std::isnan(expected.value)) {
    return reference::Accepts(expected, accuracy, y_type, actual);
  }
  if (actual == RoundTo(y_type, expected.value)) return true;
  const double error = std::abs(actual - expected.value);
  if (demand == Demand::kOneInThousand) return error <= 1e-3 + 1e-3 * std::abs(expected.value);
  return demand == Demand::kOneTerm && accuracy == AccuracyClass::kNarrow &&
         error <= 0x1p-17 * expected.row_spread;
}

void Compare(const Trial& trial, const Call& call, Demand demand, const Output& actual,
             const std::vector<reference::Expected>& expected) {
  const AccuracyClass accuracy = trial.tactic.accuracy;
  const std::string wrong = WrongElements(
      actual, call.n,
      [&](int64_t i) {
        return Meets(demand, expected[i], accuracy, call.options.y_type, actual[i]);
      },
      [&](int64_t i) { return expected[i].value; });
  if (!wrong.empty()) return trial.Fail(call, wrong);
  if (demand != Demand::kFrobenius || trial.fast_only) return;

  double squared_error = 0;
  double squared_norm = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    squared_error += (actual[i] - expected[i].value) * (actual[i] - expected[i].value);
    squared_norm += expected[i].value * expected[i].value;
  }
  const double error = std::sqrt(squared_error / squared_norm);
  const double limit = reference::FrobeniusLimit(accuracy);
  if (error > limit) {
    trial.Fail(call, absl::StrFormat("relative Frobenius error %.3g, over %g", error, limit));
  }
}

// A larger call with nothing but NaN in X, to leave the worst in whatever is reused.
Call PoisonFor(const WeightShape& shape, const Call& call) {
  const int64_t m = call.m + 3;
  Call poison = CallOf(shape, call.options.activation, std::vector<float>(m * shape.k, NAN));
  poison.group_rows = call.group_rows;
  if (!poison.group_rows.empty()) poison.group_rows.front() += static_cast<int32_t>(m - call.m);
  return poison;
}

Problem ProblemFor(const Weight& weight, const Call& call, Accumulation accumulation) {
  const int64_t groups = std::ranges::count_if(call.group_rows, [](int rows) { return rows > 0; });
  Problem problem = ProblemOf(weight, call.options.activation.recipe, call.m,
                              std::max<int64_t>(groups, 1), accumulation);
  problem.in_layer = call.in_layer;
  return problem;
}

}  // namespace

std::vector<std::unique_ptr<Backend>>& Backends() {
  static std::vector<std::unique_ptr<Backend>> backends;
  return backends;
}

std::string FailureSummary() {
  constexpr int kTacticsShown = 24;
  std::string text;
  for (const auto& [subject, tactics] : Failures()) {
    absl::StrAppendFormat(&text, "%s, %d tactics failed:", subject, tactics.size());
    int shown = 0;
    for (const auto& [name, count] : tactics) {
      if (++shown <= kTacticsShown) absl::StrAppendFormat(&text, " %s (%d)", name, count);
    }
    text += shown > kTacticsShown ? " ...\n" : "\n";
  }
  return text;
}

Output Trial::Run(const Call& call, const RunMode& mode) const {
  const int64_t y_row_bytes = call.n * SizeOf(call.options.y_type);
  Bytes shifted_x;
  if (mode.misalignment != 0) {
    shifted_x.resize(mode.misalignment);
    shifted_x.insert(shifted_x.end(), call.x.begin(), call.x.end());
  }

  const std::vector<int64_t> piece_rows =
      mode.piece_rows.empty() ? std::vector{call.m} : mode.piece_rows;
  std::vector<Bytes> buffers;
  buffers.reserve(piece_rows.size());
  std::vector<Rows> pieces;
  int64_t first = 0;
  for (const int64_t rows : piece_rows) {
    Bytes& buffer = buffers.emplace_back(rows * y_row_bytes + 2 * kGuardBytes, kPoison);
    Rows& piece =
        pieces.emplace_back(call.RowsOf(first, rows, &buffer[kGuardBytes + mode.misalignment]));
    if (mode.misalignment != 0) {
      piece.x = &shifted_x[mode.misalignment + first * call.x.size() / call.m];
    }
    if (mode.in_place) piece.c = std::memcpy(piece.y, piece.c, rows * y_row_bytes);
    first += rows;
  }
  const absl::Status status =
      backend->Run(*weight, tactic, call.Options(), pieces, call.group_rows).status();
  if (!status.ok()) Fail(call, status.ToString());
  if (absl::IsUnavailable(status)) Must(status);  // Nothing more can be learned from this device.

  Output y(call.m * call.n);
  absl::Span<float> rest = absl::MakeSpan(y);
  for (size_t i = 0; i < pieces.size(); ++i) {
    DecodeDense(call.options.y_type, pieces[i].y, 0, rest.first(pieces[i].m * call.n));
    rest.remove_prefix(pieces[i].m * call.n);
    std::memset(pieces[i].y, kPoison, pieces[i].m * y_row_bytes);
    if (buffers[i] != Bytes(buffers[i].size(), kPoison)) Fail(call, "wrote outside Y");
  }
  return y;
}

void Trial::ExpectSameBits(const Call& call, const Output& actual, absl::Span<const float> expected,
                           const std::string& what) const {
  const std::string wrong = WrongElements(
      actual, call.n,
      [&](int64_t i) {
        return BitsOf(actual[i]) == BitsOf(expected[i]) ||
               (std::isnan(actual[i]) && std::isnan(expected[i]));
      },
      [&](int64_t i) { return expected[i]; });
  if (!wrong.empty()) Fail(call, "bits differ from " + what + ": " + wrong);
}

void Trial::Fail(const Call& call, const std::string& message) const {
  const WeightShape& shape = weight->spec().shape;
  const std::string subject = absl::StrFormat("%s %s/%s", backend->device().id,
                                              NameOf(shape.format), NameOf(shape.element));
  ++Failures()[subject][std::string(tactic.name)];

  // A test shows one failure for each tactic, and two for each format.
  static std::map<const testing::TestInfo*, std::multiset<std::string>> shown_by_test;
  auto& shown = shown_by_test[testing::UnitTest::GetInstance()->current_test_info()];
  if (shown.contains(std::string(tactic.name)) || shown.count(subject) == 2 ||
      std::ssize(shown) == int64_t{2} * kFailuresShownPerTest) {
    return;
  }
  shown.insert({std::string(tactic.name), subject});
  ADD_FAILURE() << absl::StrFormat("%s %s: l=%d n=%d k=%d%s %s\n  %s", subject, tactic.name,
                                   shape.l, shape.n, shape.k, weight->wide_scales() ? " wide" : "",
                                   call.Describe(), message);
}

Subject::Subject(const TestWeight& weight) : Subject(*Must(weight.Source())) {}

Subject::Subject(const WeightSource& source)
    : reference_(Must(reference::Matrices::Read(source, ThreadsOrCores(0)))) {
  for (const auto& backend : Backends()) {
    loaded_.push_back(Must(backend->Load(source, ThreadsOrCores(0))));
    EXPECT_EQ(loaded_.back()->device_bytes(), backend->WeightBytes(spec()));
  }
}

std::vector<Trial> Subject::Trials(const Call& call) const {
  std::vector<Trial> trials;
  for (size_t i = 0; i < loaded_.size(); ++i) {
    std::set<std::string_view> seen;
    for (const Accumulation accumulation :
         {Accumulation::kDefault, Accumulation::kPrecise, Accumulation::kFast}) {
      const Problem problem = ProblemFor(*loaded_[i], call, accumulation);
      const std::vector<Tactic> tactics = Backends()[i]->Tactics(problem);
      EXPECT_FALSE(tactics.empty()) << call.Describe();
      for (const Tactic& tactic : tactics) {
        const Trial trial{Backends()[i].get(), loaded_[i].get(), tactic,
                          accumulation == Accumulation::kFast};
        if (accumulation == Accumulation::kPrecise && tactic.accuracy == AccuracyClass::kNarrow) {
          trial.Fail(call, "is narrow, and listed for precise accumulation");
        }
        if (seen.insert(tactic.name).second) trials.push_back(trial);
      }
    }
  }
  return trials;
}

std::vector<Trial> Subject::Choices(const Call& call) const {
  std::vector<Trial> trials;
  for (size_t i = 0; i < loaded_.size(); ++i) {
    const Problem problem = ProblemFor(*loaded_[i], call, Accumulation::kDefault);
    const TacticRequest request{.batch_invariant = spec().batch_invariant};
    trials.push_back({Backends()[i].get(), loaded_[i].get(),
                      Must(ChooseTactic(*Backends()[i], problem, request))});
  }
  return trials;
}

std::vector<double> Subject::Check(const Call& call, Demand demand, const CheckMode& mode) const {
  const std::vector<reference::Expected> expected =
      reference::Product(reference_, call.Options(), call.RowsOf(0, call.m, nullptr),
                         call.group_rows)
          .All();
  const Call poison = PoisonFor(spec().shape, call);
  // For each back end and order, the first tactic and its output.
  std::map<std::pair<Backend*, int>, std::pair<Tactic, Output>> firsts;
  for (const Trial& trial : Trials(call)) {
    if (mode.wanted && !mode.wanted(trial)) continue;
    const auto first = firsts.find({trial.backend, trial.tactic.order});
    if (mode.poisons_scratch && first == firsts.end()) trial.Run(poison);
    Output actual = trial.Run(call, mode.run);
    if (first != firsts.end() &&
        std::ranges::equal(actual, first->second.second, {}, BitsOf, BitsOf)) {
      continue;  // Judged already.
    }
    if (!trial.fast_only || spec().shape.k <= kLongestFastSum || demand == Demand::kEquality) {
      Compare(trial, call, demand, actual, expected);
    }
    if (first == firsts.end()) {
      firsts[{trial.backend, trial.tactic.order}] = {trial.tactic, std::move(actual)};
    } else {
      trial.ExpectSameBits(call, actual, first->second.second,
                           std::string(first->second.first.name) + ", of the same order");
    }
  }
  std::vector<double> values(expected.size());
  std::ranges::transform(expected, values.begin(), &reference::Expected::value);
  return values;
}

}  // namespace blockgemm::test
