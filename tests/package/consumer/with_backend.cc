// One product in-process, on host memory, on the best device there is.
#include <iostream>
#include <vector>

#include "blockgemm/kernels/backend.h"
#include "blockgemm/kernels/source.h"
#include "blockgemm/kernels/tactics.h"

int main() {
  constexpr int64_t kM = 2, kN = 16, kK = 64;
  const std::vector<uint8_t> codes(kN * kK / 2, 0x22);   // Every value is 1 ...
  const std::vector<uint8_t> scales(kN * kK / 32, 127);  // ... times 2^0.
  const std::vector<float> x(kM * kK, 6.0F);
  std::vector<float> y(kM * kN);

  const auto backend = blockgemm::OpenBackend("auto").value();
  const blockgemm::WeightShape shape{.format = blockgemm::Format::kMxfp4, .n = kN, .k = kK};
  const auto source = blockgemm::MakeQuantizedSource({.shape = shape}, codes, scales).value();
  const auto weight = backend->Load(*source, /*threads=*/1).value();

  const blockgemm::GemmOptions options{.activation = weight->spec().activation,
                                       .x_type = blockgemm::DType::kF32,
                                       .y_type = blockgemm::DType::kF32};
  const auto problem = blockgemm::ProblemOf(*weight, options.activation.recipe, kM);
  const auto tactic = blockgemm::ChooseTactic(*backend, problem).value();
  const blockgemm::Rows rows{.m = kM, .x = x.data(), .y = y.data()};
  std::cout << backend->Run(*weight, tactic, options, {rows}, /*group_rows=*/{}).status() << '\n';
  return y == std::vector(y.size(), 6.0F * kK) ? 0 : 1;
}
