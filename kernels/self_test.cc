#include "kernels/self_test.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <random>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "base/status.h"
#include "kernels/activation.h"
#include "kernels/formats/names.h"
#include "kernels/formats/quantize.h"
#include "kernels/forwarding_backend.h"
#include "kernels/layer_check.h"
#include "kernels/reference/reference.h"
#include "kernels/source.h"
#include "kernels/tactics.h"

namespace blockgemm {
namespace {

// More than one block each way and a multiple of none, but whole vectors, which every kernel takes.
constexpr int64_t kN = 76;
constexpr int64_t kK = 296;

// Kernels finish each of these by different code, and some hand the last to another kernel.
struct Case {
  int64_t m;
  DType y_type;
  float beta;
};
constexpr Case kCases[] = {{37, DType::kF32, 0}, {3, DType::kBf16, 0}, {5, DType::kF32, 1}};

// Normal values in bf16, whose magnitude changes every 16 so that neighbouring scales differ.
std::vector<uint8_t> MadeUpValues(int64_t count, std::minstd_rand& random) {
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  float magnitude = 1;
  for (int64_t i = 0; i < count; ++i) {
    if (i % 16 == 0) magnitude = PowerOfTwo(static_cast<int>(random() % 3));
    values[i] = magnitude * normal(random);
  }
  std::vector<uint8_t> bytes(count * SizeOf(DType::kBf16));
  EncodeDense(DType::kBf16, values, bytes.data());
  return bytes;
}

std::vector<WeightShape> Shapes() {
  std::vector<WeightShape> shapes = {
      {Format::kFp8Tensor, Element::kE5M2, 1, kN, kK},
      {Format::kInt4, Element::kUint4, 1, kN, kK, {32, DType::kF16, /*zero_points=*/true}}};
  for (const Format format : kFormats)
    shapes.push_back({format, InfoOf(format).element, 1, kN, kK});
  return shapes;
}

// One for each kind of operand that X can become. The others differ only in their scales' values.
std::vector<Recipe> Recipes(Format format) {
  std::vector<Recipe> recipes = LegalRecipes(format);
  const auto alike = [](const Recipe& a, const Recipe& b) {
    return a.quantizes == b.quantizes && a.element == b.element;
  };
  // Not ranges::unique, whose subrange the fuzzers' Clang 14 cannot compile.
  recipes.erase(std::unique(recipes.begin(), recipes.end(), alike), recipes.end());
  return recipes;
}

// What is wrong with `y`, or nothing. The bound on each element alone would miss a dropped term.
std::string Judge(const std::vector<float>& y, const std::vector<reference::Expected>& expected,
                  AccuracyClass accuracy, DType y_type) {
  double squared_error = 0;
  double squared_norm = 0;
  for (size_t i = 0; i < y.size(); ++i) {
    const double value = expected[i].value;
    if (!reference::Accepts(expected[i], accuracy, y_type, y[i])) {
      return absl::StrFormat("Y[%d,%d] is %g, not %g", i / kN, i % kN, y[i], value);
    }
    squared_error += (y[i] - value) * (y[i] - value);
    squared_norm += value * value;
  }
  const double error = std::sqrt(squared_error / squared_norm);
  const double limit = reference::FrobeniusLimit(accuracy) + (y_type == DType::kF32 ? 0 : 0x1p-8);
  return error <= limit ? "" : absl::StrFormat("relative error %.2g, over %.2g", error, limit);
}

class Examiner {
 public:
  explicit Examiner(Backend& backend) : backend_(backend) {}

  // Leaves out the families that an earlier round has failed.
  absl::Status RunRound() {
    for (const auto& [name, family] : families_) {
      if (!family.passed()) dropped_.insert(name);
    }
    for (const WeightShape& shape : Shapes()) {
      BLOCKGEMM_RETURN_IF_ERROR(TestWeight({.shape = shape}));
    }
    // Weight-only MXFP4 may have a layout and kernels of its own.
    BLOCKGEMM_RETURN_IF_ERROR(TestWeight(
        {.shape = {Format::kMxfp4, Element::kE2M1, 1, kN, kK}, .activation = {.none = true}}));
    const auto is_off = [this](std::string_view name) {
      const auto family = families_.find(name);
      return family != families_.end() && !family->second.passed();
    };
    for (const WeightShape& shape : Shapes()) {
      BLOCKGEMM_RETURN_IF_ERROR(CheckLayerTactics(
          backend_, shape, is_off,
          [&](const Tactic& tactic, const std::string& kind, const std::string& fault) {
            launch_failed_ |= !fault.empty();
            Record(tactic, shape.format, kind, fault);
          }));
    }
    return absl::OkStatus();
  }

  bool launch_failed() const { return launch_failed_; }

  SelfTestReport Report() const {
    SelfTestReport report{.device = backend_.device()};
    for (const auto& [name, family] : families_) report.families.push_back(family);
    const auto passed = [&](std::string_view name) { return families_.at(name).passed(); };
    for (const auto& [kind, families] : offers_) {
      if (report.unserved.empty() && std::ranges::none_of(families, passed)) report.unserved = kind;
    }
    return report;
  }

 private:
  absl::Status TestWeight(const WeightOptions& options) {
    const std::vector<uint8_t> values = MadeUpValues(kN * kK, random_);
    BLOCKGEMM_ASSIGN_OR_RETURN(const auto source, MakeDenseSource(options, DType::kBf16, values));
    BLOCKGEMM_ASSIGN_OR_RETURN(const auto truth, reference::Matrices::Read(*source));
    BLOCKGEMM_ASSIGN_OR_RETURN(const auto weight, backend_.Load(*source, 1));
    for (const Recipe& recipe : Recipes(options.shape.format)) {
      for (const Case& each : kCases) TestCase(*weight, truth, recipe, each);
    }
    return absl::OkStatus();
  }

  void TestCase(const Weight& weight, const reference::Matrices& truth, const Recipe& recipe,
                const Case& each) {
    const WeightShape& shape = weight.spec().shape;
    const std::string kind = absl::StrFormat("%s (%s) with Q %s", NameOf(shape.format),
                                             NameOf(shape.element), ToString(recipe));
    const Problem precise = ProblemOf(weight, recipe, each.m, 1, Accumulation::kPrecise);
    std::set<std::string_view>& offered = offers_[kind];
    for (const Tactic& tactic : backend_.Tactics(precise)) offered.insert(tactic.family);

    const GemmOptions options{.activation = {recipe}, .y_type = each.y_type, .beta = each.beta};
    const std::vector<uint8_t> x = MadeUpValues(each.m * kK, random_);
    const std::vector<uint8_t> c = MadeUpValues(each.m * kN, random_);
    std::vector<uint8_t> y(each.m * kN * SizeOf(each.y_type));
    const Rows rows{.m = each.m, .x = x.data(), .c = c.data(), .y = y.data()};
    const std::vector<reference::Expected> expected =
        reference::Product(truth, options, rows).All(1);
    // Were every answer the same, one that a kernel never wrote could pass on what the last left.
    GemmOptions negated = options;
    negated.alpha = -1;
    negated.beta = -each.beta;
    bool negate = false;

    for (const Tactic& tactic :
         backend_.Tactics(ProblemOf(weight, recipe, each.m, 1, Accumulation::kFast))) {
      if (dropped_.contains(tactic.family)) continue;
      negate = !negate;
      const absl::Status status =
          backend_.Run(weight, tactic, negate ? negated : options, {rows}, {}).status();
      launch_failed_ |= !status.ok();
      std::vector<float> actual(expected.size());
      DecodeDense(each.y_type, y.data(), 0, absl::MakeSpan(actual));
      if (negate) std::ranges::transform(actual, actual.begin(), std::negate());
      const std::string fault =
          status.ok() ? Judge(actual, expected, tactic.accuracy, each.y_type) : status.ToString();

      Record(tactic, shape.format, absl::StrFormat("%s, m=%d", kind, each.m), fault);
    }
  }

  void Record(const Tactic& tactic, Format format, const std::string& kind,
              const std::string& fault) {
    FamilyReport& family = families_[tactic.family];
    family.family = tactic.family;
    ++family.launches;
    if (fault.empty()) return;
    ++family.failures;
    if (!exemplified_.emplace(tactic.family, format).second) return;
    family.examples.push_back(absl::StrFormat("%s on %s: %s", tactic.name, kind, fault));
  }

  Backend& backend_;
  std::minstd_rand random_;
  std::map<std::string_view, FamilyReport> families_;
  // By kind of call, the families that take it whatever its accumulation.
  std::map<std::string, std::set<std::string_view>> offers_;
  std::set<std::pair<std::string_view, Format>> exemplified_;
  std::set<std::string_view> dropped_;
  bool launch_failed_ = false;
};

class RestrictedBackend final : public ForwardingBackend {
 public:
  RestrictedBackend(std::unique_ptr<Backend> backend, std::vector<std::string> families)
      : ForwardingBackend(std::move(backend)), families_(std::move(families)) {}

  std::vector<Tactic> Tactics(const Problem& problem) const override {
    std::vector<Tactic> tactics = ForwardingBackend::Tactics(problem);
    std::erase_if(tactics, [&](const Tactic& tactic) {
      return std::ranges::find(families_, tactic.family) == families_.end();
    });
    return tactics;
  }

  std::optional<WeightShare> Share(const Weight& weight) const override {
    std::optional<WeightShare> share = ForwardingBackend::Share(weight);
    if (share) share->families = families_;
    return share;
  }

 private:
  const std::vector<std::string> families_;
};

}  // namespace

std::string SelfTestReport::ToString() const {
  std::string text = absl::StrFormat("Self-test of %s (%s), in %.2f s\n", device.id, device.model,
                                     absl::ToDoubleSeconds(elapsed));
  for (const FamilyReport& each : families) {
    if (each.passed()) {
      absl::StrAppendFormat(&text, "  %s: passed %d launches\n", each.family, each.launches);
      continue;
    }
    absl::StrAppendFormat(&text, "  %s: FAILED %d of %d launches, and is switched off\n",
                          each.family, each.failures, each.launches);
    for (const std::string& example : each.examples) absl::StrAppend(&text, "    ", example, "\n");
  }
  if (!unserved.empty()) absl::StrAppend(&text, "No family that passed serves ", unserved, ".\n");
  return text;
}

absl::StatusOr<SelfTestReport> SelfTest(Backend& backend) {
  const absl::Time start = absl::Now();
  Examiner examiner(backend);
  absl::Status status = examiner.RunRound();
  // A kernel that faults can take the device with it, so the others must show that they still work.
  if (status.ok() && examiner.launch_failed()) status = examiner.RunRound();
  SelfTestReport report = examiner.Report();
  report.elapsed = absl::Now() - start;
  if (status.ok()) return report;
  return absl::Status(status.code(), absl::StrCat("the self-test stopped: ", status.message(), "\n",
                                                  report.ToString()));
}

absl::StatusOr<std::unique_ptr<Backend>> KeepPassingFamilies(std::unique_ptr<Backend> backend,
                                                             const SelfTestReport& report) {
  if (!report.unserved.empty()) {
    return absl::FailedPreconditionError(
        absl::StrCat("no kernel family that passed its self-test on ", report.device.id, " serves ",
                     report.unserved));
  }
  std::vector<std::string> passed;
  for (const FamilyReport& each : report.families) {
    if (each.passed()) passed.push_back(each.family);
  }
  return std::make_unique<RestrictedBackend>(std::move(backend), std::move(passed));
}

}  // namespace blockgemm
