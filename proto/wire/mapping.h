// What a caller and the server say on the SOCK_SEQPACKET socket that OpenMapping names.
//
//   caller: the ticket                server: Welcome, and the descriptor of a Tally
//   caller: Request to map a weight   server: Offer, and the descriptor of the weight's slab
//   caller: Request to release one    (no answer)
//
// The server keeps each weight that it has offered until it is released or the caller hangs up, and
// never hangs up first. Each side must first know that the other has its KernelsId, which covers
// this file: only the first field of Welcome has to stay as it is.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <vector>

#include "absl/status/statusor.h"
#include "base/descriptor.h"
#include "kernels/weight.h"

namespace blockgemm::mapping {

inline constexpr size_t kTicketBytes = 32;
inline constexpr size_t kMaxRequestBytes = 1024;

struct Welcome {
  std::string kernels_id;
  std::string build;
  std::string device;
  std::string model;
  std::string uuid;

  auto Fields() { return std::tie(kernels_id, build, device, model, uuid); }
};

struct Request {
  uint64_t lease = 0;  // To release, or 0 to map.
  std::string name;
  std::string version;  // Empty for any.

  auto Fields() { return std::tie(lease, name, version); }
};

struct Offer {
  absl::StatusCode code = absl::StatusCode::kOk;
  std::string error;
  uint64_t lease = 0;
  std::string version;
  WeightSpec spec;
  bool wide_scales = false;
  std::string layout;
  int64_t slab_bytes = 0;
  int64_t offset = 0;
  std::vector<std::string> families;
  std::string tuning;  // TuningTable::ToJson, or empty if it is the same as in the last offer.

  auto Fields() {
    return std::tie(code, error, lease, version, spec.shape, spec.activation.recipe,
                    spec.activation.input_scale.values, spec.activation.input_scale.kind,
                    spec.batch_invariant, spec.segment_rows, spec.global_scales.values,
                    spec.global_scales.kind, spec.bias, wide_scales, layout, slab_bytes, offset,
                    families, tuning);
  }
};

// Plain values go as they lie in memory, and a sequence as its length and its elements.
template <typename T>
void Append(const T& value, std::string& bytes) {
  if constexpr (std::is_trivially_copyable_v<T>) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof(value));
  } else {
    Append(uint64_t{value.size()}, bytes);
    for (const auto& element : value) Append(element, bytes);
  }
}

template <typename T>
bool Consume(std::string_view& bytes, T& value) {
  if constexpr (std::is_trivially_copyable_v<T>) {
    if (bytes.size() < sizeof(value)) return false;
    std::memcpy(&value, bytes.data(), sizeof(value));
    bytes.remove_prefix(sizeof(value));
  } else {
    uint64_t size = 0;
    if (!Consume(bytes, size) || size > bytes.size()) return false;
    value.resize(size);
    for (auto& element : value) {
      if (!Consume(bytes, element)) return false;
    }
  }
  return true;
}

template <typename Message>
std::string Encode(Message message) {
  std::string bytes;
  std::apply([&](const auto&... field) { (Append(field, bytes), ...); }, message.Fields());
  return bytes;
}

// After a failure, `message` holds the fields before the one that was cut short.
template <typename Message>
bool Decode(std::string_view bytes, Message& message) {
  return std::apply([&](auto&... field) { return (Consume(bytes, field) && ...); },
                    message.Fields());
}

// A bias can outgrow any socket's buffer, so a reply's text travels in a memfd of its own. The
// server then never waits for a caller to read.
struct Reply {
  std::string text;
  FileDescriptor memory{};  // Invalid if there is none.
};

absl::Status Send(int socket, const Reply& reply);
absl::StatusOr<Reply> Receive(int socket);

}  // namespace blockgemm::mapping
