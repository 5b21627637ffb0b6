add_host_sources(cost.cc family.cc)
add_kernels(sm_90a
  "ExpertsKernel<Packing::kLiftedMxfp4, Unit::kE4M3>"
  "ExpertsKernel<Packing::kFp8Block, Unit::kE4M3>"
  "ExpertsKernel<Packing::kFp8, Unit::kE4M3>"
  "ExpertsKernel<Packing::kInt4, Unit::kBf16>"
  "ExpertsKernel<Packing::kAsymmetricInt4, Unit::kBf16>"
  "ExpertsKernel<Packing::kSpreadMxfp4, Unit::kBf16>"
  "ExpertsKernel<Packing::kSpreadNvfp4, Unit::kBf16>")
