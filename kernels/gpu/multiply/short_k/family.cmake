add_host_sources(cost.cc family.cc)
foreach(packing kLiftedMxfp4 kSpreadMxfp4 kSpreadNvfp4 kMxfp8 kFp8Block kFp8 kInt4 kAsymmetricInt4)
  add_kernels(sm_90a "ShortKernel<Packing::${packing}>")
endforeach()
