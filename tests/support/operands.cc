#include "tests/support/operands.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "kernels/formats/int4.h"
#include "kernels/formats/names.h"
#include "kernels/formats/quantize.h"
#include "tests/support/status.h"

namespace blockgemm::test {
namespace {

// The bytes that hold only codes of the wanted kind.
Bytes CodeAlphabet(Element element, Values values) {
  const auto wanted = [&](int code) {
    if (element == Element::kUint4) return true;
    const float value = Decode(element, code);
    if (values == Values::kIntegers) return std::abs(value) <= 3 && value == std::trunc(value);
    return std::isfinite(value);
  };
  Bytes alphabet;
  for (int byte = 0; byte < 256; ++byte) {
    if (HasNibbles(element) ? wanted(byte % 16) && wanted(byte / 16) : wanted(byte)) {
      alphabet.push_back(byte);
    }
  }
  return alphabet;
}

// Of either sign, and in float16 down among its subnormals.
ScaleGroup RandomInt4Group(ScaleType type, Values values, float row_factor, Random& random) {
  const int span = values != Values::kWide ? 3 : IsF16(type) ? 18 : 20;
  const float magnitude = values == Values::kIntegers
                              ? row_factor * random.PowerOfTwo(-2, -1)
                              : (1 + random.Uniform()) * random.PowerOfTwo(-span, span) / 32;
  return {random.OneIn(4) ? -magnitude : magnitude, random.Between(0, kLargestInt4Code)};
}

Bytes RandomScales(const FormatInfo& format, int64_t rows, int64_t k, Values values,
                   Random& random) {
  const ScaleType type = format.scale_type;
  const int64_t per_row = ScalesPerRow(format, k);
  const int span = values == Values::kWide ? 20 : 3;
  Bytes scales(rows * per_row * SizeOf(type));
  for (int64_t row = 0; row < rows; ++row) {
    const float row_factor = random.PowerOfTwo(-1, 1);
    for (int64_t i = row * per_row; i < (row + 1) * per_row; ++i) {
      if (IsInt4(type)) {
        StoreGroup(type, RandomInt4Group(type, values, row_factor, random), scales.data(), i);
      } else if (values == Values::kIntegers) {
        StoreScale(type, row_factor * random.PowerOfTwo(0, 1), scales.data(), i);
      } else if (type == ScaleType::kE4M3) {
        scales[i] = random.Between(0, 0x7E);
      } else {
        const float significand = type == ScaleType::kF32 ? 1 + random.Uniform() : 1;
        StoreScale(type, significand * random.PowerOfTwo(-span, span), scales.data(), i);
      }
    }
  }
  return scales;
}

GlobalScales RandomGlobalScale(Values values, float magnitude, Random& random) {
  const float multiplier =
      magnitude * (values == Values::kIntegers ? 0.25F : 0.004F * (1 + random.Uniform()));
  if (random.OneIn(2)) return {{multiplier}};
  return {{1 / multiplier}, ScaleKind::kDivisor};
}

// The largest value of a block for which `recipe` finds a power-of-two scale.
float Peak(const Recipe& recipe) {
  if (!recipe.quantizes || InfoOf(recipe.format).scale_type == ScaleType::kE8M0) return 6;
  if (recipe.format != Format::kNvfp4) return 7;
  return recipe.source == ScaleSource::kGiven ? 6 : 5.25F;
}

// Works in runs of 16 values, the smallest block, and changes a run's factor every 32.
std::vector<float> RandomRows(int64_t rows, int64_t k, Values values, float magnitude, float peak,
                              Random& random) {
  const bool integers = values == Values::kIntegers;
  const int span = values == Values::kWide ? 12 : values == Values::kFullRange ? 3 : 0;
  std::vector<float> out(rows * k);
  for (int64_t row = 0; row < rows; ++row) {
    const float row_factor = magnitude * (integers ? random.PowerOfTwo(0, 2) : 1);
    float factor = 1;
    for (int64_t first = 0; first < k; first += 16) {
      if (first % 32 == 0) factor = row_factor * random.PowerOfTwo(-span, integers ? 1 : span);
      const int count = static_cast<int>(std::min<int64_t>(16, k - first));
      float* run = &out[row * k + first];
      std::generate_n(run, count, [&] {
        if (integers) return factor * static_cast<float>(random.Between(-3, 3));
        return factor * (values == Values::kPositive ? 0.5F + random.Uniform() : random.Normal());
      });
      if (integers) run[random.Between(0, count - 1)] = factor * (random.OneIn(2) ? peak : -peak);
    }
  }
  return out;
}

Bytes Rearrange(const Bytes& plain, const StoredMatrix& matrix, int64_t matrices) {
  Bytes stored;
  for (int64_t i = 0; i < matrices; ++i) {
    const Bytes one = matrix.FromRowMajor(plain.data() + i * plain.size() / matrices, 0xFF);
    stored.insert(stored.end(), one.begin(), one.end());
  }
  return stored;
}

// `bytes` holds `m` rows.
absl::Span<const uint8_t> RowRange(const Bytes& bytes, int64_t m, int64_t first, int64_t count) {
  if (bytes.empty()) return {};
  return absl::MakeSpan(bytes).subspan(first * bytes.size() / m, count * bytes.size() / m);
}

}  // namespace

Bytes Dense(DType type, absl::Span<const float> values) {
  Bytes bytes(values.size() * SizeOf(type));
  EncodeDense(type, values, bytes.data());
  return bytes;
}

Bytes RandomBytes(int64_t count, const Bytes& alphabet, Random& random) {
  Bytes bytes(count);
  uint64_t bits = 0;
  for (int64_t i = 0; i < count; ++i, bits >>= 16) {
    if (i % 4 == 0) bits = random.Bits();
    bytes[i] = alphabet[(bits & 0xFFFF) * alphabet.size() >> 16];
  }
  return bytes;
}

std::vector<float> SmallIntegers(int64_t count, Random& random) {
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(random.Between(-8, 8));
  return values;
}

WeightShape ShapeOf(Format format, int64_t n, int64_t k, int64_t l) {
  return {format, InfoOf(format).element, l, n, k};
}

std::vector<WeightShape> EveryKind(int64_t n, int64_t k, int64_t l) {
  std::vector<WeightShape> shapes;
  shapes.reserve(kFormats.size() + 2);
  for (const Format format : kFormats) shapes.push_back(ShapeOf(format, n, k, l));
  shapes.push_back({Format::kFp8Tensor, Element::kE5M2, l, n, k});
  shapes.push_back({Format::kInt4, Element::kUint4, l, n, k, {32, DType::kF16, true}});
  return shapes;
}

absl::StatusOr<std::unique_ptr<WeightSource>> TestWeight::Source() const {
  if (dense_type) return MakeDenseSource(options, *dense_type, data);
  return MakeQuantizedSource(options, data, scales, layouts);
}

TestWeight TestWeight::In(const WeightLayouts& other) const {
  const WeightShape& shape = options.shape;
  const auto codes = Must(StoredMatrix::OfCodes("", other.data, shape.element, shape.n, shape.k));
  const auto blocks = Must(StoredMatrix::OfScales(
      "", other.scales, shape.format, ScaleRows(shape, shape.n), shape.k, shape.scale_groups));
  return {.options = options,
          .data = Rearrange(data, codes, shape.l),
          .scales = Rearrange(scales, blocks, shape.l),
          .layouts = other};
}

TestWeight RandomWeight(const WeightShape& shape, Values values, Random& random, float magnitude) {
  TestWeight weight{.options = {.shape = shape}};
  if (values == Values::kNormal || values == Values::kPositive) {
    weight.dense_type = DType::kBf16;
    weight.data =
        Dense(DType::kBf16, RandomRows(shape.l * shape.n, shape.k, values, magnitude, 0, random));
    return weight;
  }
  weight.data = RandomBytes(shape.l * shape.n * CodeBytesPerRow(shape.element, shape.k),
                            CodeAlphabet(shape.element, values), random);
  weight.scales =
      RandomScales(InfoOf(shape), shape.l * ScaleRows(shape, shape.n), shape.k, values, random);
  if (InfoOf(shape.format).has_global_scale) {
    GlobalScales& scales = weight.options.global_scales = RandomGlobalScale(values, 1, random);
    while (std::ssize(scales.values) < shape.l) {
      scales.values.push_back(scales.values[0] * random.PowerOfTwo(-2, 2));
    }
  }
  return weight;
}

TestWeight WeightOf(const WeightShape& shape,
                    const std::function<float(int64_t, int64_t)>& code_value) {
  const int64_t row_bytes = CodeBytesPerRow(shape.element, shape.k);
  const int bits = HasNibbles(shape.element) ? 4 : 8;
  TestWeight weight{.options = {.shape = shape}, .data = Bytes(shape.l * shape.n * row_bytes)};
  for (int64_t row = 0; row < shape.l * shape.n; ++row) {
    for (int64_t i = 0; i < shape.k; ++i) {
      const float value = code_value(row, i);
      const uint8_t code =
          shape.element == Element::kUint4 ? NearestInt4Code(value) : Encode(shape.element, value);
      weight.data[row * row_bytes + i * bits / 8] |= code << i * bits % 8;
    }
  }
  const int64_t rows = shape.l * ScaleRows(shape, shape.n);
  weight.scales.resize(rows * ScaleBytesPerRow(shape));
  for (int64_t i = 0; i < rows * ScalesPerRow(shape); ++i) {
    StoreGroup(InfoOf(shape).scale_type, {1, kMiddleInt4Code}, weight.scales.data(), i);
  }
  return weight;
}

TestWeight Ones(const WeightShape& shape) {
  return WeightOf(shape, [](int64_t, int64_t) { return 1.0F; });
}

TestWeight Identity(Format format, int64_t size) {
  return WeightOf(ShapeOf(format, size, size),
                  [](int64_t row, int64_t column) { return row == column ? 1.0F : 0.0F; });
}

GemmOptions Call::Options() const {
  GemmOptions whole = options;
  if (!bias.empty()) whole.bias = bias.data();
  return whole;
}

Rows Call::RowsOf(int64_t first, int64_t count, void* y) const {
  const auto start = [&](const Bytes& bytes) { return RowRange(bytes, m, first, count).data(); };
  return {count, start(x), start(x_scales), start(c), y};
}

Call Call::Slice(int64_t first, int64_t count) const {
  const auto copy = [&](const Bytes& bytes) {
    const absl::Span<const uint8_t> range = RowRange(bytes, m, first, count);
    return Bytes(range.begin(), range.end());
  };
  Call slice{options, count, n, copy(x), copy(x_scales), copy(c), bias, {}};
  int64_t begin = 0;
  for (const int64_t rows : group_rows) {
    const int64_t shared = std::min(begin + rows, first + count) - std::max(begin, first);
    slice.group_rows.push_back(static_cast<int32_t>(std::max<int64_t>(shared, 0)));
    begin += rows;
  }
  return slice;
}

std::string Call::Describe() const {
  std::string text = absl::StrFormat("m=%d Q=%s x=%s y=%s", m, ToString(options.activation.recipe),
                                     options.x_quantized ? "quantized" : NameOf(options.x_type),
                                     NameOf(options.y_type));
  if (options.alpha != 1) absl::StrAppendFormat(&text, " alpha=%g", options.alpha);
  if (options.beta != 0) {
    absl::StrAppendFormat(&text, " beta=%g c=%s", options.beta, NameOf(options.c_type));
  }
  if (!bias.empty()) text += " bias";
  if (!group_rows.empty()) text += " groups=" + absl::StrJoin(group_rows, ",");
  return text;
}

Call RandomCall(const WeightSpec& weight, const CallPlan& plan, Random& random) {
  const WeightShape& shape = weight.shape;
  Call call{.options = {.activation = plan.recipe ? Activation{*plan.recipe} : weight.activation,
                        .x_quantized = plan.x_quantized,
                        .x_type = plan.x_type,
                        .c_type = plan.c_type,
                        .y_type = plan.y_type,
                        .alpha = plan.alpha,
                        .beta = plan.beta},
            .m = plan.group_rows.empty()
                     ? plan.m
                     : std::reduce(plan.group_rows.begin(), plan.group_rows.end()),
            .n = shape.n,
            .group_rows = plan.group_rows};
  Activation& activation = call.options.activation;
  const Recipe recipe = activation.recipe;
  if (plan.x_quantized) {
    const GlobalScales global = InfoOf(recipe.format).has_global_scale
                                    ? RandomGlobalScale(plan.values, 1, random)
                                    : GlobalScales{};
    activation = Must(ResolveQuantizedX(shape, recipe.format, recipe.element, global));
    call.x = RandomBytes(call.m * CodeBytesPerRow(recipe.element, shape.k),
                         CodeAlphabet(recipe.element, plan.values), random);
    call.x_scales = RandomScales(InfoOf(recipe.format), call.m, shape.k, plan.values, random);
  } else {
    if (plan.recipe && recipe.source == ScaleSource::kGiven) {
      activation.input_scale = RandomGlobalScale(plan.values, plan.magnitude, random);
    }
    call.x = Dense(plan.x_type,
                   RandomRows(call.m, shape.k, plan.values, plan.magnitude, Peak(recipe), random));
  }
  if (plan.beta != 0) call.c = Dense(plan.c_type, SmallIntegers(call.m * shape.n, random));
  if (plan.bias) call.bias = SmallIntegers(shape.l * shape.n, random);
  return call;
}

Call CallOf(const WeightShape& shape, const Activation& activation, absl::Span<const float> x,
            DType x_type) {
  return {.options = {.activation = activation, .x_type = x_type, .y_type = DType::kF32},
          .m = std::ssize(x) / shape.k,
          .n = shape.n,
          .x = Dense(x_type, x)};
}

}  // namespace blockgemm::test
