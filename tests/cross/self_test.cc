// The least program that links a whole back end: the server's self-test, without the server.

#include "kernels/self_test.h"

#include <algorithm>
#include <iostream>

int main(int argc, char** argv) {
  const auto backend = blockgemm::OpenBackend(argc > 1 ? argv[1] : "auto");
  const auto report = backend.ok() ? blockgemm::SelfTest(**backend) : backend.status();
  if (!report.ok()) {
    std::cerr << report.status() << "\n";
    return 1;
  }
  std::cout << report->ToString();
  return std::ranges::all_of(report->families, &blockgemm::FamilyReport::passed) ? 0 : 1;
}
