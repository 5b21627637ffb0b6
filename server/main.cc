// blockgemm-server: parses flags, serves until SIGTERM or SIGINT, and drains.
#include <csignal>
#include <cstdlib>
#include <exception>
#include <string>
#include <utility>

#include "CLI/CLI.hpp"
#include "absl/strings/str_format.h"
#include "kernels/backend.h"
#include "kernels/status.h"
#include "proto/process.h"
#include "server/server.h"
#include "spdlog/sinks/stdout_sinks.h"
#include "spdlog/spdlog.h"

namespace blockgemm::server {
namespace {

struct Flags {
  Options options;
  std::string device = "auto";
  BackendOptions backend;
  double grace_seconds = absl::ToDoubleSeconds(options.grace_period);
};

void DefineLimits(CLI::App& app, Options& options) {
  const auto count = [&app](const char* flag, int64_t& value, const char* help, int64_t least,
                            int64_t most) {
    return app.add_option(flag, value, help)->check(CLI::Range(least, most))->group("Limits");
  };
  const auto bytes = [&count](const char* flag, int64_t& value, const char* help, int64_t least,
                              int64_t most = int64_t{1} << 50) {
    count(flag, value, help, least, most)->transform(CLI::AsSizeValue(true).description(""));
  };
  bytes("--max-message-bytes", options.max_message_bytes, "One request or reply, such as 256MiB",
        2 * kMiB, INT32_MAX);
  bytes("--max-in-flight-bytes", options.max_in_flight_bytes,
        "Operands and results of all accepted calls", 1);
  bytes("--max-weight-bytes", options.max_weight_bytes, "All weights; 0 is the device's memory", 0);
  bytes("--max-upload-bytes", options.max_upload_bytes,
        "All uploads in progress; 0 is half of the host's memory", 0);
  bytes("--shm-region-bytes", options.shm_region_bytes, "Each shared-memory region", kMiB);
  bytes("--staging-bytes", options.staging_bytes, "Pinned memory for gRPC calls", kMiB);
  count("--max-rpcs", options.max_rpcs, "RPCs in progress, streams included", 1, 65536);
  count("--stream-depth", options.stream_depth, "Calls of one stream in progress", 1, 256);
  count("--max-merge", options.max_merge, "Calls in one launch; 1 turns merging off", 1, 256);
  count("--max-shm-regions", options.max_shm_regions, "Open shared-memory regions", 1, 4096);
  count("--max-metric-shapes", options.max_metric_shapes,
        "Shapes with a latency histogram of their own", 0, 65536);
}

void DefineFlags(CLI::App& app, Flags& flags) {
  Options& options = flags.options;
  app.option_defaults()->always_capture_default();
  app.set_version_flag("--version", BuildName());
  app.add_option("--listen", options.listen, "HOST:PORT or unix:PATH; may be repeated");
  app.add_option("--metrics-listen", options.metrics_listen,
                 "HOST:PORT for /metrics; empty for none");
  app.add_option("--device", flags.device, "auto, cpu, cuda:N or hip:N");
  app.add_flag("--shm", options.shm, "Let callers on this host use shared memory");
  app.add_option("--store", options.store,
                 "A folder that keeps weights and tuned tactics across restarts");
  app.add_option("--preload", options.preload, "A store to load at the start and never write to");
  app.add_option("--tuning-file", options.tuning_file,
                 "Tuned tactics: read at the start, written when one is kept");
  app.add_option("--grace-seconds", flags.grace_seconds, "How long a stop waits for accepted calls")
      ->check(CLI::Range(0.0, 86400.0));
  app.add_option("--cpu-threads", flags.backend.cpu_threads,
                 "Threads of the CPU back end; 0 is one per core")
      ->check(CLI::Range(0, 1024));
  app.add_option("--upload-threads", options.upload_threads,
                 "Threads that pack an upload; 0 is half of the cores, from 2 to 8")
      ->check(CLI::Range(0, 1024));
  DefineLimits(app, options);
}

// Threads inherit the mask, so this comes before any starts.
sigset_t BlockStopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return signals;
}

absl::Status Serve(Flags flags) {
  const sigset_t stop_signals = BlockStopSignals();
  (void)std::signal(SIGPIPE, SIG_IGN);
  (void)std::signal(SIGXFSZ, SIG_IGN);  // A file size limit fails an upload, not the server.
  TuneProcessForCalls();

  BLOCKGEMM_ASSIGN_OR_RETURN(auto backend, OpenBackend(flags.device, flags.backend));
  spdlog::info("device {} ({})", backend->device().id, backend->device().model);
  flags.options.grace_period = absl::Seconds(flags.grace_seconds);
  BLOCKGEMM_ASSIGN_OR_RETURN(const auto server,
                             Server::Start(std::move(backend), std::move(flags.options)));
  for (const std::string& warning : server->warnings()) spdlog::warn("{}", warning);
  for (const std::string& address : server->addresses()) spdlog::info("listening on {}", address);
  if (!server->metrics_address().empty()) spdlog::info("metrics on {}", server->metrics_address());
  spdlog::info("ready");

  int signal = 0;
  sigwait(&stop_signals, &signal);
  spdlog::info("stopping");
  if (!server->Drain()) spdlog::warn("cancelling the calls that outlasted the grace period");
  return absl::OkStatus();
}

}  // namespace
}  // namespace blockgemm::server

int main(int argc, char** argv) try {
  CLI::App app("Multiplies callers' activations by quantized weights that it keeps on a device.");
  blockgemm::server::Flags flags;
  blockgemm::server::DefineFlags(app, flags);
  CLI11_PARSE(app, argc, argv);

  spdlog::set_default_logger(spdlog::stderr_logger_mt("blockgemm"));
  spdlog::set_pattern("%Y-%m-%dT%H:%M:%S.%eZ %l %v", spdlog::pattern_time_type::utc);
  const absl::Status status = blockgemm::server::Serve(std::move(flags));
  if (!status.ok()) spdlog::error("{}", std::string(status.message()));
  return status.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const std::exception& error) {
  absl::FPrintF(stderr, "%s\n", error.what());
  return EXIT_FAILURE;
}
