#include "server/log.h"

#include <array>
#include <chrono>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "spdlog/logger.h"
#include "spdlog/sinks/stdout_sinks.h"

#ifdef BLOCKGEMM_ABSL_LOG
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_sink.h"
#include "absl/log/log_sink_registry.h"
#else
#include "google/protobuf/stubs/logging.h"
#include "grpc/support/log.h"
#endif

namespace blockgemm::server {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kMaxMessageBytes = 4096;
constexpr int kSparingPerMinute = 10;

struct State {
  LogFormat format = LogFormat::kText;
  spdlog::logger logger{"blockgemm", std::make_shared<spdlog::sinks::stderr_sink_mt>()};
  std::mutex mutex;
  Clock::time_point minute_end;
  int64_t this_minute = 0;
};

// Never destroyed: gRPC's threads may log while the process exits.
State* state = nullptr;

std::string Printable(std::string_view text) {
  std::string out;
  for (const unsigned char c : text.substr(0, kMaxMessageBytes)) {
    if (absl::ascii_isprint(c)) {
      out += static_cast<char>(c);
    } else {
      absl::StrAppendFormat(&out, "\\x%02x", c);
    }
  }
  if (text.size() > kMaxMessageBytes) out += "...";
  return out;
}

// Both libraries quote what callers sent, such as a header that does not parse.
void CaptureLibraryLogs() {
#ifdef BLOCKGEMM_ABSL_LOG
  class Sink final : public absl::LogSink {
    void Send(const absl::LogEntry& entry) override { LogSparingly(entry.text_message()); }
  };
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  absl::AddLogSink(new Sink);
#else
  gpr_set_log_function([](gpr_log_func_args* entry) { LogSparingly(entry->message); });
  google::protobuf::SetLogHandler([](google::protobuf::LogLevel, const char*, int,
                                     const std::string& message) { LogSparingly(message); });
#endif
}

}  // namespace

void StartLogging(LogFormat format) {
  state = new State{format};
  state->logger.set_pattern(format == LogFormat::kJson
                                ? R"({"time":"%Y-%m-%dT%H:%M:%S.%eZ","level":"%l","message":"%v"})"
                                : "%Y-%m-%dT%H:%M:%S.%eZ %l %v",
                            spdlog::pattern_time_type::utc);
  CaptureLibraryLogs();
}

void Log(Severity severity, std::string_view message) {
  if (state == nullptr) return;
  constexpr std::array kLevels = {spdlog::level::info, spdlog::level::warn, spdlog::level::err};
  std::string text = Printable(message);
  if (state->format == LogFormat::kJson) {
    text = absl::StrReplaceAll(text, {{"\\", "\\\\"}, {"\"", "\\\""}});
  }
  state->logger.log(kLevels.at(static_cast<size_t>(severity)), spdlog::string_view_t(text));
}

void LogSparingly(std::string_view message) {
  if (state == nullptr) return;
  const std::lock_guard lock(state->mutex);
  if (const Clock::time_point now = Clock::now(); now >= state->minute_end) {
    state->minute_end = now + std::chrono::minutes(1);
    const int64_t dropped = std::exchange(state->this_minute, 0) - kSparingPerMinute;
    if (dropped > 0) Log(Severity::kWarning, absl::StrCat(dropped, " warnings were left out"));
  }
  if (++state->this_minute <= kSparingPerMinute) Log(Severity::kWarning, message);
}

}  // namespace blockgemm::server
