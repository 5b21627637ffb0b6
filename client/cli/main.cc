// The blockgemm command: its flags, and nothing else.
#include <CLI/CLI.hpp>
#include <cerrno>
#include <cstdio>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/file.h"
#include "base/flags.h"
#include "base/status.h"
#include "base/version.h"
#include "client/cli/commands.h"
#include "client/cli/interrupt.h"
#include "client/cli/perf.h"
#include "client/cli/server_flags.h"
#include "kernels/formats/names.h"
#include "kernels/layer.h"

namespace blockgemm::cli {
namespace {

using Action = std::function<absl::Status(const Client&)>;

// `Target` is the enum, or an optional one.
template <typename Enum, typename Target>
CLI::Option* AddEnum(CLI::App& app, const std::string& flag, Target& target,
                     const std::string& help) {
  const auto parse = [flag, &target](const std::string& text) {
    const absl::StatusOr<Enum> value = Parse<Enum>(flag.substr(flag.find("--")), text);
    if (!value.ok()) throw CLI::ValidationError(std::string(value.status().message()));
    target = *value;
  };
  return app.add_option_function<std::string>(flag, parse, help)->type_name("NAME");
}

// Commas separate the values, so that a list never swallows the arguments after it.
template <typename T>
CLI::Option* AddList(CLI::App& app, const std::string& flag, std::vector<T>& target,
                     const std::string& help) {
  return app.add_option(flag, target, help)->delimiter(',')->allow_extra_args(false);
}

// --NAME-scale multiplies and --NAME-divisor divides.
void AddScale(CLI::App& app, const std::string& name, GlobalScales& scales,
              const std::string& help) {
  const auto add = [&](const std::string& flag, ScaleKind kind, const std::string& text) {
    const auto set = [&scales, kind](const std::vector<float>& values) {
      scales = {{values.begin(), values.end()}, kind};
    };
    return app.add_option_function<std::vector<float>>(flag, set, text)
        ->delimiter(',')
        ->allow_extra_args(false);
  };
  CLI::Option* multiplier = add("--" + name + "-scale", ScaleKind::kMultiplier, help);
  add("--" + name + "-divisor", ScaleKind::kDivisor, "The same, as a divisor")
      ->excludes(multiplier);
}

void AddFormat(CLI::App& app, std::optional<Format>& format, std::optional<Element>& element,
               const std::string& help) {
  const auto add_name = [](std::string* names, Format each) { names->append(NameOf(each)); };
  AddEnum<Format>(app, "-f,--format", format,
                  help + ": " + absl::StrJoin(kFormats, ", ", add_name));
  AddEnum<Element>(app, "--element", element, "e4m3 or e5m2, for fp8_tensor");
}

void AddScaleGroups(CLI::App& command, ScaleGroups& groups) {
  CLI::App& app = *command.add_option_group("For --format int4");
  app.add_option("--group-size", groups.size,
                 "Values under one scale: 32, 64, 128, or -1 for a row")
      ->capture_default_str();
  AddEnum<DType>(app, "--scale-dtype", groups.scale_type, "bfloat16, the default, or float16");
  app.add_flag("--zero-points", groups.zero_points, "Each group has its own");
}

void AddActivation(CLI::App& app, ActivationFlags& flags) {
  app.add_option("--activation", flags.text,
                 "How X is quantized: none, or a format with options, such as mxfp8:floor");
  AddScale(app, "input", flags.input_scale, "A calibrated scale for X, as a multiplier");
}

void AddAccumulation(CLI::App& app, Accumulation& accumulation) {
  AddEnum<Accumulation>(app, "--accumulation", accumulation, "default, precise or fast");
}

CLI::App& AddCodes(CLI::App& command, QuantizedFlags& flags) {
  CLI::App& app = *command.add_option_group("For a .npy file of codes");
  app.add_option("--scales", flags.scales_path, "A .npy file of block scales");
  AddList(app, "--shape", flags.shape, "In values, where the file's own shape does not tell");
  AddEnum<Layout>(app, "--data-layout", flags.data_layout,
                  "row_major, aiter_weight or trtllm_weight");
  AddEnum<Layout>(app, "--scale-layout", flags.scale_layout,
                  "row_major, column_major, aiter_scale, mfma16, mfma32, 128x4, 8x4, trtllm_scale");
  AddScale(app, "global", flags.global_scale, "For nvfp4 and fp8_tensor, as a multiplier");
  return app;
}

void AddProblem(CLI::App& app, ProblemFlags& flags) {
  app.add_option("weight", flags.weight, "A weight on the server");
  AddList(app, "-m,--m", flags.m, "Rows of X; several for several problems")->default_str("1");
  AddFormat(app, flags.format, flags.element, "With --shape, describes a weight instead");
  AddScaleGroups(app, flags.scale_groups);
  AddList(app, "--shape", flags.shape, "N,K or L,N,K");
  AddActivation(app, flags.activation);
  AddAccumulation(app, flags.accumulation);
}

Action DefineInfo(CLI::App& /*app*/) { return Info; }

Action DefineList(CLI::App& app) {
  auto prefix = std::make_shared<std::string>();
  app.add_option("prefix", *prefix, "Only the names that start with this");
  return [prefix](const Client& client) { return List(client, *prefix); };
}

Action DefineDelete(CLI::App& app) {
  auto names = std::make_shared<std::vector<std::string>>();
  auto are_models = std::make_shared<bool>();
  app.add_option("names", *names, "The weights to free")->required();
  app.add_flag("--model", *are_models, "The names are those of models");
  return [names, are_models](const Client& client) {
    return *are_models ? DeleteModels(client, *names) : Delete(client, *names);
  };
}

Action DefineModels(CLI::App& app, const ServerFlags& server) {
  auto name = std::make_shared<std::string>();
  app.add_option("name", *name, "Only this model, with each of its weights");
  return [name, &server](const Client& /*client*/) { return Models(server, *name); };
}

void AddFusions(CLI::App& app, checkpoint::Fusions& fusions) {
  const auto choose = [&fusions](const std::string& name) {
    fusions.qkv |= name == "qkv" || name == "all";
    fusions.gate_up |= name == "gate_up" || name == "all";
    fusions.experts |= name == "experts" || name == "all";
  };
  app.add_option("--fuse", "Join q/k/v, gate/up, or each expert's tensors into a stack")
      ->delimiter(',')
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)
      ->type_name("WHAT")
      ->check(CLI::IsMember({"qkv", "gate_up", "experts", "all"}))
      ->each(choose);
}

Action DefineLoad(CLI::App& app, const ServerFlags& server) {
  auto flags = std::make_shared<LoadFlags>();
  app.add_option("path", flags->path,
                 "A model's folder, a shard index, .safetensors, .gguf or .npy")
      ->required();
  app.add_option("--model", flags->model, "Make or replace this model, in one step");
  AddFormat(app, flags->quantized.format, flags->quantized.element, "Quantize dense weights to");
  AddScaleGroups(app, flags->quantized.scale_groups);
  AddActivation(app, flags->activation);
  app.add_option("--include", flags->plan.include, "Only layers that match this glob or re:REGEX")
      ->allow_extra_args(false);
  app.add_option("--harmless", flags->plan.harmless,
                 "Pass over unknown tensors and config keys that match this glob or re:REGEX")
      ->allow_extra_args(false);
  app.add_option("--prefix", flags->plan.prefix, "Put this before every name");
  AddFusions(app, flags->plan.fusions);
  app.add_flag("--batch-invariant", flags->plan.batch_invariant, "The same bits at every M");
  app.add_flag("-n,--dry-run", flags->dry_run, "Say what would be loaded; needs no server");
  app.add_option("-j,--jobs", flags->jobs, "Uploads at a time")
      ->check(CLI::Range(1, 16))
      ->capture_default_str();
  app.add_option("--retry-seconds", flags->retry_seconds, "To keep trying a busy or silent server")
      ->check(CLI::Range(0.0, 86400.0))
      ->capture_default_str();
  app.add_option("--name", flags->name, "For a .npy file: the weight's name, if not the file's");
  app.add_option("--bias", flags->bias_path, "For a .npy file: a .npy file of the bias");
  AddList(AddCodes(app, flags->quantized), "--segment-rows", flags->segment_rows,
          "The rows under each global scale");
  return [flags, &server](const Client& /*client*/) {
    flags->server = server;
    return Load(*flags);
  };
}

Action DefineGemm(CLI::App& app) {
  auto flags = std::make_shared<GemmFlags>();
  GemmRequest& request = flags->request;
  app.add_option("weight", request.weight, "A weight on the server")->required();
  app.add_option("x", flags->x_path, "A .npy file of X, [..., K]")->required();
  app.add_option("y,-o,--output", flags->output_path, "The .npy file to write Y to")->required();
  AddEnum<DType>(app, "--out-dtype", request.output_type,
                 "bfloat16, float16 or float32; by default that of X, or float32 for codes");
  app.add_option("--alpha", request.alpha, "Multiplies the product")->capture_default_str();
  app.add_option("--beta", request.beta, "Multiplies C; by default 1");
  app.add_option("--c", flags->c_path, "A .npy file of C, to add");
  app.add_option("--bias", flags->bias_path, "A .npy file of a bias, in place of the weight's");
  AddList(app, "--group-rows", request.group_rows, "For a stack: the rows that go to each matrix");
  AddActivation(app, flags->activation);
  AddAccumulation(app, request.accumulation);
  app.add_option("--tactic", request.tactic, "A name from `blockgemm tactics`");
  app.add_option("--version", request.version, "Fail unless the weight has this version");
  app.add_option("--timeout", flags->timeout_seconds, "In seconds");
  QuantizedFlags& codes = flags->quantized;
  AddFormat(AddCodes(app, codes), codes.format, codes.element, "What X holds");
  return [flags](const Client& client) { return Gemm(client, *flags); };
}

// CLI11's own map of names would also take the enum's numbers.
template <typename Enum>
void AddChoice(CLI::App& app, const std::string& flag, Enum& target,
               const std::map<std::string, Enum>& choices, const std::string& help) {
  const auto choose = [&target, choices](const std::string& name) { target = choices.at(name); };
  app.add_option_function<std::string>(flag, choose, help)->check(CLI::IsMember(choices));
}

Action DefineFfn(CLI::App& app) {
  auto flags = std::make_shared<FfnFlags>();
  FfnRequest& request = flags->request;
  GatingOptions& gating = request.gating;
  app.add_option("gate_up", request.gate_up_weight, "A weight of [L, 2 * inner, K]")->required();
  app.add_option("down", request.down_weight, "A weight of [L, N, inner]")->required();
  app.add_option("x", flags->x_path, "A .npy file of X, [..., K]")->required();
  app.add_option("y,-o,--output", flags->output_path, "The .npy file to write Y to")->required();
  CLI::Option* ids = app.add_option("--expert-ids", flags->expert_ids_path,
                                    "A .npy file of integers, [..., top_k]; -1 adds nothing");
  ids->needs(
      app.add_option("--expert-weights", flags->expert_weights_path, "A .npy file of their weights")
          ->needs(ids));
  std::map<std::string, Gating> gatings;
  for (const Gating each : kGatings) gatings.emplace(InfoOf(each).name, each);
  AddChoice(app, "--gating", gating.function, gatings, "By default silu");
  AddChoice(app, "--gate-layout", gating.layout,
            {{"halves", GateLayout::kHalves}, {"interleaved", GateLayout::kInterleaved}},
            "By default halves");
  app.add_option("--gating-alpha", gating.alpha, "For clamped_swiglu and situ")
      ->capture_default_str();
  app.add_option("--gating-limit", gating.limit, "For the clamped and capped gatings, and situ")
      ->capture_default_str();
  app.add_flag("--weights-on-input", request.weights_on_input,
               "The expert weights multiply each expert's input, not its output")
      ->needs(ids);
  app.add_flag("--round-expert-outputs", request.round_expert_outputs,
               "To bfloat16 before they are added, which is faster");
  AddEnum<DType>(app, "--out-dtype", request.output_type,
                 "bfloat16, float16 or float32; by default that of X");
  AddAccumulation(app, request.accumulation);
  app.add_option("--gate-up-version", request.gate_up_version, "Fail unless it has this version");
  app.add_option("--down-version", request.down_version, "Likewise");
  app.add_option("--timeout", flags->timeout_seconds, "In seconds");
  return [flags](const Client& client) { return Ffn(client, *flags); };
}

Action DefineTactics(CLI::App& app) {
  auto flags = std::make_shared<ProblemFlags>();
  AddProblem(app, *flags);
  return [flags](const Client& client) { return Tactics(client, *flags); };
}

Action DefineTune(CLI::App& app) {
  auto flags = std::make_shared<TuneFlags>();
  AddProblem(app, flags->problem);
  app.add_flag("--keep", flags->keep, "Have the server use the fastest from now on");
  app.add_option("--save", flags->save_path, "Add the fastest to this tuning file");
  return [flags](const Client& client) { return Tune(client, *flags); };
}

Action DefinePerf(CLI::App& app, const ServerFlags& server) {
  auto flags = std::make_shared<PerfFlags>();
  LoadShape& load = flags->load;
  AddProblem(app, flags->problem);
  app.option_defaults()->always_capture_default();
  app.add_option("--transport", load.transport, "shm has X and Y in place; shm-copy copies them")
      ->check(CLI::IsMember({"unary", "stream", "shm", "shm-copy"}));
  app.add_option("--clients", load.clients, "Concurrent callers")->check(CLI::Range(1, 1024));
  app.add_option("--depth", load.depth, "Calls in flight on a stream")->check(CLI::Range(1, 256));
  app.add_option("--rate", load.rate, "Poisson arrivals per second, in place of a closed loop")
      ->check(CLI::Range(0.01, 1e9))
      ->default_str("");
  app.add_option("--seconds", load.seconds, "To measure for")->check(CLI::Range(0.001, 3600.0));
  app.add_option("--warmup", load.warmup_seconds, "Seconds before that")
      ->check(CLI::Range(0.0, 3600.0));
  app.add_option("--csv", flags->csv_path, "Write the figures to this file too");
  return [flags, &server](const Client& client) {
    flags->server = server;
    return Perf(client, *flags);
  };
}

Action DefineTop(CLI::App& app) {
  auto flags = std::make_shared<TopFlags>();
  app.add_option("prefix", flags->prefix, "Only the names that start with this");
  app.add_option("--interval", flags->interval_seconds, "Seconds that each table covers")
      ->check(CLI::Range(0.1, 3600.0))
      ->capture_default_str();
  app.add_option("-n,--lines", flags->lines, "The most weights to show")
      ->check(CLI::Range(1, INT32_MAX))
      ->capture_default_str();
  app.add_flag("--total", flags->total, "Cover the time since each weight was loaded");
  return [flags](const Client& client) { return Top(client, *flags); };
}

void AddServer(CLI::App& app, ServerFlags& flags) {
  app.add_option("-s,--server", flags.address,
                 "HOST:PORT or unix:PATH; for replicas, several with commas, or dns:///NAME:PORT")
      ->capture_default_str();
  app.add_option("--copies", flags.copies, "Weights are spread over the servers, each on so many")
      ->check(CLI::Range(1, 1024));
  app.add_option("--token-file", flags.token_path,
                 "Holds the token; by default $BLOCKGEMM_TOKEN does");
  app.add_flag("--tls", flags.use_tls, "Use TLS; each flag below implies it");
  // Even with an empty value, as from an unset variable, which must not mean clear text.
  const auto add = [&](const char* flag, std::string& target, const char* help) {
    app.add_option(flag, target, help)->each([&flags](const std::string&) {
      flags.use_tls = true;
    });
  };
  add("--tls-ca", flags.tls.ca_file, "The server's CA, in place of the system's");
  add("--tls-cert", flags.tls.cert_file, "A client certificate");
  add("--tls-key", flags.tls.key_file, "Its key");
  add("--tls-server-name", flags.tls.server_name, "The name in the server's certificate");
}

int Main(int argc, char** argv) {
  CLI::App app("The client of a blockgemm server.", "blockgemm");
  app.set_version_flag("-V,--version", std::string(Version()));
  app.require_subcommand(1)->fallthrough();
  ServerFlags server;
  AddServer(app, server);

  std::map<const CLI::App*, Action> actions;
  const auto define = [&](const char* name, const char* help, const auto& add_flags) {
    CLI::App* command = app.add_subcommand(name, help);
    actions[command] = add_flags(*command);
  };
  define("load", "Upload a checkpoint or a .npy file",
         [&server](CLI::App& command) { return DefineLoad(command, server); });
  define("gemm", "Multiply a .npy file by a weight", DefineGemm);
  define("ffn", "Run a gated feed-forward layer on a .npy file", DefineFfn);
  define("list", "List the weights", DefineList);
  define("models", "List the models, and who holds them",
         [&server](CLI::App& command) { return DefineModels(command, server); });
  define("delete", "Free weights or models", DefineDelete);
  define("info", "Show the server's device, memory and limits", DefineInfo);
  define("tactics", "List the kernels that can run a problem", DefineTactics);
  define("tune", "Time those kernels", DefineTune);
  define("perf", "Measure latency and throughput under load",
         [&server](CLI::App& command) { return DefinePerf(command, server); });
  define("top", "Show the busiest weights, live", DefineTop);
  const std::set<std::string> may_be_empty = {"prefix",     "--prefix",  "--tls-ca",
                                              "--tls-cert", "--tls-key", "--tls-server-name"};
  if (const auto exit_code = ParseStrictly(app, argc, argv, may_be_empty)) return *exit_code;

  CatchInterrupts();
  const absl::Status status = [&]() -> absl::Status {
    BLOCKGEMM_RETURN_IF_ERROR(server.ReadToken());
    BLOCKGEMM_ASSIGN_OR_RETURN(const Client client, server.Connect());
    BLOCKGEMM_RETURN_IF_ERROR(actions.at(app.get_subcommands()[0])(client));
    if (std::fflush(stdout) == 0 && std::ferror(stdout) == 0) return absl::OkStatus();
    return FileError(errno, "write to", "standard output");
  }();
  if (status.ok()) return 0;
  std::fflush(stdout);
  absl::FPrintF(stderr, "blockgemm: %s: %s\n", absl::StatusCodeToString(status.code()),
                status.message());
  return 1;
}

}  // namespace
}  // namespace blockgemm::cli

int main(int argc, char** argv) { return blockgemm::cli::Main(argc, argv); }
