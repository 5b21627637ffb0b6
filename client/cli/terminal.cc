#include "client/cli/terminal.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "kernels/formats/names.h"

namespace blockgemm::cli {
namespace {

constexpr std::string_view kEraseLine = "\r\x1b[K";

}  // namespace

TerminalSize TerminalSizeOf(int descriptor) {
  winsize size{};
  if (ioctl(descriptor, TIOCGWINSZ, &size) != 0 || size.ws_row == 0 || size.ws_col == 0) return {};
  return {size.ws_row, size.ws_col};
}

std::vector<std::string> LinesOf(const Table& table) {
  std::vector<size_t> widths;
  for (const auto& row : table) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::vector<std::string> lines;
  for (const auto& row : table) {
    std::string& line = lines.emplace_back();
    for (size_t i = 0; i < row.size(); ++i) {
      line.append(row[i]).append(widths[i] - row[i].size() + 2, ' ');
    }
    absl::StripTrailingAsciiWhitespace(&line);
  }
  return lines;
}

void Print(const Table& table) {
  for (const std::string& line : LinesOf(table)) absl::PrintF("%s\n", line);
}

std::string ByteText(int64_t bytes) {
  constexpr std::array kUnits = {"B", "kB", "MB", "GB", "TB"};
  auto amount = static_cast<double>(bytes);
  size_t unit = 0;
  for (; amount >= 1000 && unit + 1 < kUnits.size(); ++unit) amount /= 1000;
  return absl::StrFormat("%.*f %s", unit == 0 ? 0 : 1, amount, kUnits[unit]);
}

std::string FigureText(double value) {
  constexpr int kMostDecimals = 9;
  int decimals = 0;
  for (double scaled = value; 0 < scaled && scaled < 99.95 && decimals < kMostDecimals;
       scaled *= 10) {
    ++decimals;
  }
  return absl::StrFormat("%.*f", decimals, value);
}

std::string CeilingsText(const Ceilings& ceilings) {
  std::vector<std::string> parts;
  if (const auto rate = ceilings.memory_bytes_per_second) {
    parts.push_back(absl::StrFormat("memory %g GB/s", *rate / 1e9));
  }
  for (const auto& [unit, rate] : ceilings.operations_per_second) {
    parts.push_back(absl::StrFormat("%s %g TFLOP/s", unit, rate / 1e12));
  }
  return parts.empty() ? "not known" : absl::StrJoin(parts, ", ");
}

std::string ShapeText(const WeightShape& shape) {
  const std::string matrix = absl::StrFormat("%dx%d", shape.n, shape.k);
  return shape.l == 1 ? matrix : absl::StrFormat("%dx%s", shape.l, matrix);
}

std::string FormatText(const WeightShape& shape) {
  if (shape.format == Format::kInt4)
    return absl::StrFormat("%s:%s", NameOf(shape.format), ToString(shape.scale_groups));
  if (shape.element == InfoOf(shape.format).element) return std::string(NameOf(shape.format));
  return absl::StrFormat("%s:%s", NameOf(shape.format), NameOf(shape.element));
}

ProgressBar::ProgressBar() : visible_(isatty(STDERR_FILENO) == 1) {}

ProgressBar::~ProgressBar() {
  if (visible_) absl::FPrintF(stderr, "%s", kEraseLine);
}

void ProgressBar::Say(std::string_view line) {
  const absl::MutexLock lock(&mutex_);
  if (visible_) absl::FPrintF(stderr, "%s", kEraseLine);
  absl::PrintF("%s\n", line);
  std::fflush(stdout);
}

void ProgressBar::Show(int64_t done, int64_t total, std::string_view label) {
  constexpr int kWidth = 24;
  if (!visible_ || total <= 0) return;
  const absl::MutexLock lock(&mutex_);
  if (done < total && absl::Now() < next_draw_) return;
  next_draw_ = absl::Now() + absl::Milliseconds(50);
  const std::string line =
      absl::StrFormat("[%-*s] %3d%% %s", kWidth, std::string(done * kWidth / total, '#'),
                      done * 100 / total, label);
  // A line that wraps could not be erased.
  absl::FPrintF(stderr, "%s%s", kEraseLine,
                line.substr(0, TerminalSizeOf(STDERR_FILENO).columns - 1));
}

}  // namespace blockgemm::cli
