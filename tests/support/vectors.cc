#include "tests/support/vectors.h"

#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>
#include <stdexcept>

#include "kernels/formats/quantize.h"

namespace blockgemm::test {
namespace {

std::string Directory() {
  const char* directory = std::getenv("BLOCKGEMM_VECTORS");
  return directory == nullptr ? "" : directory;
}

}  // namespace

std::vector<float> Vector::Floats() const {
  std::vector<float> values(bytes.size() / sizeof(float));
  DecodeDense(DType::kF32, bytes.data(), 0, absl::MakeSpan(values));
  return values;
}

bool HaveVectors() { return !Directory().empty(); }

std::map<std::string, Vector> ReadVectors(const std::string& name) {
  const std::string path = Directory() + "/" + name + ".safetensors";
  std::ifstream file(path, std::ios::binary);
  const auto read = [&](void* out, int64_t bytes) {
    if (!file.read(static_cast<char*>(out), bytes)) throw std::runtime_error("cannot read " + path);
  };
  int64_t header_bytes = 0;
  read(&header_bytes, sizeof(header_bytes));
  std::string text(header_bytes, ' ');
  read(text.data(), header_bytes);
  const std::streampos data = file.tellg();

  std::map<std::string, Vector> vectors;
  const nlohmann::json header = nlohmann::json::parse(text);
  for (const auto& [key, entry] : header.items()) {
    if (key == "__metadata__") continue;
    const auto [begin, end] = entry.at("data_offsets").get<std::pair<int64_t, int64_t>>();
    Vector& vector = vectors[key];
    entry.at("shape").get_to(vector.shape);
    vector.bytes.resize(end - begin);
    file.seekg(data + begin);
    read(vector.bytes.data(), end - begin);
  }
  return vectors;
}

}  // namespace blockgemm::test
