// Small files for the tests, and as the fuzzers' seeds.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_format.h"

namespace blockgemm::checkpoint {

template <typename T>
std::string Encoded(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

inline std::string WithLength(const std::string& text) {
  return Encoded<uint64_t>(text.size()) + text;
}

inline std::string Safetensors(std::string_view dtype, std::string_view shape,
                               std::string_view offsets, size_t bytes) {
  return WithLength(absl::StrFormat(R"({"t":{"dtype":"%s","shape":%s,"data_offsets":%s}})", dtype,
                                    shape, offsets)) +
         std::string(bytes, '\1');
}

inline std::string Npy(std::string_view descr, std::string_view fortran, std::string_view shape,
                       size_t bytes) {
  const std::string header =
      absl::StrFormat("{'descr': %s, 'fortran_order': %s, 'shape': %s, }\n", descr, fortran, shape);
  return "\x93NUMPY" + Encoded<uint16_t>(1) + Encoded(static_cast<uint16_t>(header.size())) +
         header + std::string(bytes, '\1');
}

// `extents` has the fastest axis first. `value` is a metadata value, its type included.
inline std::string Gguf(uint32_t type, const std::vector<uint64_t>& extents,
                        const std::string& data,
                        const std::string& value = Encoded<uint32_t>(8) + WithLength("text"),
                        uint64_t offset = 0) {
  std::string file = "GGUF" + Encoded<uint32_t>(3) + Encoded<uint64_t>(1) + Encoded<uint64_t>(1) +
                     WithLength("key") + value + WithLength("t") +
                     Encoded(static_cast<uint32_t>(extents.size()));
  for (const uint64_t extent : extents) file += Encoded(extent);
  file += Encoded(type) + Encoded(offset);
  return file.append(-file.size() % 32, '\0') + data;
}

inline std::vector<std::string> SafetensorsSamples() {
  return {Safetensors("BF16", "[2,3]", "[0,12]", 12), Safetensors("F4", "[3,8]", "[0,12]", 12),
          Safetensors("F32", "[]", "[0,4]", 4), Safetensors("U8", "[2,0,3]", "[0,0]", 0)};
}

inline std::vector<std::string> NpySamples() {
  return {Npy("'<f4'", "False", "(2, 3)", 24), Npy("'>f8'", "True", "(2, 1, 3)", 48),
          Npy("'|u1'", "False", "(5L,)", 5), Npy("'<V2'", "False", "()", 2)};
}

inline std::vector<std::string> GgufSamples() {
  const std::string array = Encoded<uint32_t>(9) + Encoded<uint32_t>(0) + WithLength("abc");
  return {Gguf(39, {32, 2}, std::string(34, '\1')), Gguf(40, {64, 1, 2}, std::string(72, '\1')),
          Gguf(1, {3}, std::string(6, '\1'), array)};
}

}  // namespace blockgemm::checkpoint
