#include "bench/gemm/shapes.h"

#include <algorithm>
#include <random>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "bench/gemm/table.h"
#include "kernels/activation.h"
#include "kernels/formats/names.h"
#include "kernels/source.h"

namespace blockgemm::bench {
namespace {

absl::StatusOr<Shape> ParseShape(Record& record) {
  Shape shape{.activation = record["activation"]};
  BLOCKGEMM_ASSIGN_OR_RETURN(shape.weight.format, Parse<Format>("format", record["format"]));
  shape.weight.element = InfoOf(shape.weight.format).element;
  if (const std::string& groups = record["scale_groups"]; !groups.empty()) {
    BLOCKGEMM_ASSIGN_OR_RETURN(shape.weight.scale_groups, ParseScaleGroups("scale_groups", groups));
  }
  BLOCKGEMM_ASSIGN_OR_RETURN(shape.weight.n, Count(record, "n", kMaxN));
  BLOCKGEMM_ASSIGN_OR_RETURN(shape.weight.k, Count(record, "k", kMaxK));
  BLOCKGEMM_ASSIGN_OR_RETURN(shape.weight.l, Count(record, "l", kMaxMatrices));
  BLOCKGEMM_ASSIGN_OR_RETURN(shape.m, Count(record, "m", kMaxM / shape.weight.l));
  BLOCKGEMM_RETURN_IF_ERROR(CheckShape(shape.weight));
  BLOCKGEMM_RETURN_IF_ERROR(ParseActivation(shape.activation).status());
  if (const std::string& uneven = record["uneven"];
      !uneven.empty() && !absl::SimpleAtob(uneven, &shape.uneven)) {
    return absl::InvalidArgumentError(
        absl::StrCat("uneven is \"", uneven, "\"; it must be 1, 0 or empty"));
  }
  return shape;
}

}  // namespace

absl::StatusOr<std::vector<Shape>> ReadShapes(std::istream& csv) {
  std::vector<Shape> shapes;
  const auto add = [&](Record& record) -> absl::Status {
    BLOCKGEMM_ASSIGN_OR_RETURN(Shape shape, ParseShape(record));
    const auto kin =
        std::ranges::find(shapes.rbegin(), shapes.rend(), shape.weight, &Shape::weight);
    shapes.insert(kin == shapes.rend() ? shapes.end() : kin.base(), std::move(shape));
    return absl::OkStatus();
  };
  BLOCKGEMM_RETURN_IF_ERROR(ReadTable(csv, {"format", "m", "n", "k", "l"}, add));
  if (shapes.empty()) return absl::InvalidArgumentError("no shapes below the header");
  return shapes;
}

std::vector<int32_t> GroupRows(const Shape& shape) {
  std::vector<int32_t> counts(shape.weight.l, shape.uneven ? 0 : static_cast<int32_t>(shape.m));
  if (!shape.uneven) return counts;
  std::mt19937 generator;
  std::vector<double> popularity(counts.size());
  std::ranges::generate(popularity, [&] { return std::exponential_distribution()(generator); });
  std::discrete_distribution<size_t> router(popularity.begin(), popularity.end());
  for (int64_t row = 0; row < shape.m * shape.weight.l; ++row) ++counts[router(generator)];
  return counts;
}

}  // namespace blockgemm::bench
