// The server's log, on standard error. A message is always one line of printable ASCII, whatever
// text it is given. Thread-safe, and silent until StartLogging.
#pragma once

#include <cstdint>
#include <string_view>

namespace blockgemm::server {

enum class LogFormat : uint8_t { kText, kJson };
enum class Severity : uint8_t { kInfo, kWarning, kError };

// Also takes over what gRPC and protobuf log. Call it before any thread starts.
void StartLogging(LogFormat format);

void Log(Severity severity, std::string_view message);
// A warning that callers can provoke at will. Past a few a minute, these are only counted.
void LogSparingly(std::string_view message);

}  // namespace blockgemm::server
