#include "tests/server/test_server.h"

#include <arpa/inet.h>
#include <netinet/in.h>

#include <array>
#include <stdexcept>
#include <utility>

#include "absl/time/clock.h"
#include "kernels/formats/names.h"
#include "kernels/formats/quantize.h"
#include "proto/wire/region.h"

namespace blockgemm::test {
namespace {

server::Options OnLoopback(server::Options options) {
  options.listen = {"127.0.0.1:0"};
  options.metrics_listen = "127.0.0.1:0";
  return options;
}

ActivationRequest RequestFor(const Activation& activation) {
  ActivationRequest request = Must(ParseActivation(ToString(activation.recipe)));
  request.input_scale = activation.input_scale;
  return request;
}

}  // namespace

std::string& TestDevice() {
  static std::string device = "cpu";
  return device;
}

void Eventually(absl::FunctionRef<bool()> condition) {
  const absl::Time deadline = absl::Now() + absl::Seconds(30);
  while (!condition()) {
    if (absl::Now() > deadline) throw std::runtime_error("a condition never came true");
    absl::SleepFor(absl::Microseconds(200));
  }
}

UploadRequest UploadOf(const std::string& name, const TestWeight& weight) {
  const WeightOptions& options = weight.options;
  const WeightShape& shape = options.shape;
  const Dims dims = shape.l == 1 ? Dims{shape.n, shape.k} : Dims{shape.l, shape.n, shape.k};
  UploadRequest request = {
      .name = name, .activation = options.activation, .batch_invariant = options.batch_invariant};
  if (weight.dense_type) {
    request.weight = DenseWeight{{*weight.dense_type, dims, weight.data},
                                 shape.format,
                                 shape.element,
                                 options.global_scales,
                                 options.segment_rows,
                                 shape.scale_groups};
  } else {
    request.weight =
        QuantizedTensor{shape.format,          shape.element,         dims,
                        weight.data,           weight.layouts.data,   weight.scales,
                        weight.layouts.scales, options.global_scales, options.segment_rows,
                        shape.scale_groups};
  }
  if (!options.bias.empty())
    request.bias = {DType::kF32, {shape.l, shape.n}, BytesOf(options.bias)};
  return request;
}

GemmRequest RequestOf(const std::string& name, const Call& call, const WeightShape& shape) {
  const GemmOptions& options = call.options;
  GemmRequest request = {.weight = name,
                         .output_type = options.y_type,
                         .alpha = options.alpha,
                         .beta = options.beta,
                         .group_rows = {call.group_rows.begin(), call.group_rows.end()}};
  if (options.x_quantized) {
    request.x = QuantizedTensor{.format = options.activation.recipe.format,
                                .element = options.activation.recipe.element,
                                .shape = {call.m, shape.k},
                                .data = call.x,
                                .scales = call.x_scales};
    if (InfoOf(options.activation.recipe.format).has_global_scale) {
      std::get<QuantizedTensor>(request.x).global_scale = options.activation.input_scale;
    }
  } else {
    request.x = Tensor{options.x_type, {call.m, shape.k}, call.x};
    request.activation = RequestFor(options.activation);
  }
  if (!call.c.empty()) request.c = {options.c_type, {call.m, call.n}, call.c};
  if (!call.bias.empty()) request.bias = {DType::kF32, {shape.l, shape.n}, BytesOf(call.bias)};
  return request;
}

GemmRequest Constant::On(const std::string& name) const {
  return {.weight = name, .x = Tensor{DType::kBf16, shape_, x_}, .output_type = DType::kF32};
}

Constant::Constant(int64_t m, int64_t k, float value)
    : shape_{m, k}, x_(Dense(DType::kBf16, std::vector<float>(m * k, value))) {}

Bytes BitsOf(const GemmResult& result) { return {result.y.data.begin(), result.y.data.end()}; }

std::vector<float> ValuesOf(const GemmResult& result) {
  std::vector<float> values(result.y.data.size() / SizeOf(result.y.type));
  DecodeDense(result.y.type, result.y.data.data(), 0, absl::MakeSpan(values));
  return values;
}

const Call& Uploaded::AddCall(const CallPlan& plan) {
  return calls.emplace_back(RandomCall(spec, plan, random));
}

GemmRequest Uploaded::Request(const CallPlan& plan) {
  return RequestOf(info.name, AddCall(plan), spec.shape);
}

TestServer::TestServer(server::Options options)
    : TestServer(std::make_unique<FakeBackend>(Must(OpenBackend(TestDevice()))),
                 std::move(options)) {}

TestServer::TestServer(std::unique_ptr<FakeBackend> fake, server::Options options)
    : backend(*fake),
      server(Must(server::Server::Start(std::move(fake), OnLoopback(std::move(options))))),
      client(Connect()) {}

TestServer::~TestServer() {
  if (server != nullptr) backend.Release();
  for (const auto& call : started_) call.wait();
}

Client TestServer::Connect(const ClientOptions& options) const {
  return Must(Client::Connect(server->addresses().front(), options));
}

Uploaded TestServer::Upload(const std::string& name, const WeightShape& shape,
                            uint64_t seed) const {
  Random random(seed);
  TestWeight weight = RandomWeight(shape, Values::kNormal, random);
  WeightSpec spec = Must(weight.Source())->spec();
  WeightInfo info = Must(client.Upload(UploadOf(name, weight)));
  return {std::move(weight), std::move(spec), std::move(info), random};
}

WeightInfo TestServer::UploadOnes(const std::string& name, int64_t n, int64_t k, int64_t l) const {
  return Must(client.Upload(UploadOf(name, Ones(ShapeOf(Format::kMxfp4, n, k, l)))));
}

void TestServer::Occupy() {
  UploadOnes("occupier", 1, 32);
  const size_t before = backend.launches().size();
  backend.Hold();
  Start([this] { return client.Gemm(Constant(1, 32, 6).On("occupier")); });
  Eventually([&] { return backend.launches().size() > before; });
}

std::shared_future<Answer> TestServer::Start(std::function<Answer()> call) {
  return started_.emplace_back(std::async(std::launch::async, std::move(call)));
}

std::shared_future<Answer> TestServer::Queue(std::function<Answer()> call) {
  const int64_t before = queued();
  std::shared_future<Answer> answer = Start(std::move(call));
  Eventually([&] { return queued() > before; });
  return answer;
}

std::shared_future<Answer> TestServer::Queue(const GemmRequest& request,
                                             const CallOptions& options) {
  return Queue([this, request, options] { return client.Gemm(request, options); });
}

void TestServer::AwaitIdle() const {
  server::Engine& engine = server->engine();
  Eventually([&] {
    return engine.in_flight().entries() == 0 && engine.in_flight().used() == 0 &&
           engine.registry().upload_bytes().used() == 0;
  });
}

std::string HttpGet(const std::string& address, const std::string& path) {
  const auto port = static_cast<uint16_t>(std::stoi(address.substr(address.rfind(':') + 1)));
  const sockaddr_in target = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
  const FileDescriptor connection(socket(AF_INET, SOCK_STREAM, 0));
  const std::string request = "GET " + path + " HTTP/1.0\r\n\r\n";
  if (connect(connection.get(), reinterpret_cast<const sockaddr*>(&target), sizeof(target)) != 0 ||
      write(connection.get(), request.data(), request.size()) < 0) {
    throw std::runtime_error("cannot scrape " + address);
  }
  std::string text;
  std::array<char, 4096> buffer = {};
  for (ssize_t size = 0; (size = read(connection.get(), buffer.data(), buffer.size())) > 0;) {
    text.append(buffer.data(), size);
  }
  return text;
}

double MetricAt(const std::string& address, const std::string& series) {
  const std::string text = HttpGet(address, "/metrics");
  const size_t found = text.find("\n" + series + " ");
  return found == std::string::npos ? -1 : std::stod(text.substr(found + series.size() + 2));
}

}  // namespace blockgemm::test
