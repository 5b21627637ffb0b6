// One product on the server whose address is the argument.
#include <iostream>
#include <vector>

#include "blockgemm/client/cpp/client.h"

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  using blockgemm::BytesOf, blockgemm::DType, blockgemm::Tensor;
  constexpr int64_t kN = 16, kK = 64;
  const std::vector<float> w(kN * kK, 1.0F);
  const std::vector<float> x(kK, 6.0F);

  const auto client = blockgemm::Client::Connect(argv[1]).value();
  const blockgemm::DenseWeight weight{Tensor{DType::kF32, {kN, kK}, BytesOf(w)}};
  std::cout << client.Upload({.name = "w", .weight = weight}).value().version << '\n';
  const auto result =
      client.Gemm({.weight = "w", .x = Tensor{DType::kF32, {1, kK}, BytesOf(x)}}).value();
  return result.y.data == BytesOf(std::vector(kN, 6.0F * kK)) ? 0 : 1;
}
