target_sources(blockgemm_kernels PRIVATE
  backend.cc cost_model.cc device.cc gemm.cc kernel_table.cc owned.cc pack.cc packed_weight.cc
  pins.cc prepare.cu runtime.cc schedule.cc staging.cc tactics.cc transfer.cu)
target_compile_definitions(blockgemm_kernels PRIVATE BLOCKGEMM_CUDA)
target_link_libraries(blockgemm_kernels PRIVATE absl::cleanup absl::memory CUDA::cudart_static)

# Each decoder's kernels get a source file of their own, so that they compile in parallel.
function(add_kernels target header specialization)
  string(MAKE_C_IDENTIFIER ${specialization} name)
  file(CONFIGURE OUTPUT ${name}.cu CONTENT "#include \"${header}\"
namespace blockgemm::gpu { template const void* ${specialization}(int, InputCase); }
")
  target_sources(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${name}.cu)
endfunction()

# wgmma exists on sm_90a alone, whatever the other kernels are built for.
add_library(blockgemm_hopper OBJECT)
set_target_properties(blockgemm_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
target_sources(blockgemm_kernels PRIVATE $<TARGET_OBJECTS:blockgemm_hopper>)

foreach(packing kMxfp4 kNvfp4 kMxfp8 kFp8Block kFp8)
  add_kernels(blockgemm_kernels kernels/gpu/portable.cuh "PortableKernel<Packing::${packing}>")
  add_kernels(blockgemm_hopper kernels/cuda/wgmma.cuh "WgmmaKernel<Packing::${packing}, Unit::kBf16>")
endforeach()
foreach(packing kMxfp4 kFp8Block kFp8)
  add_kernels(blockgemm_hopper kernels/cuda/wgmma.cuh "WgmmaKernel<Packing::${packing}, Unit::kE4M3>")
endforeach()
