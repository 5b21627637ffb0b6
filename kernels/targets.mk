#   make cross          compile and link every GPU architecture into build-cross-*, and check the code
#   make cross-sample   compile and check one decoder of each kernel for every architecture

.PHONY: cross cross-configure cross-sample

CROSS_PACKAGES := clang-22 lld-22 clang-tools-22 llvm-22 libamdhip64-dev
# These lie beside build/, so that ccache sees the same paths and reuses its Hopper kernels.
CROSS_BUILD = cmake --build build-cross-$(1) --parallel $(JOBS) --target
CROSS_CHECK = PATH=$$PATH:$$(echo .venv/lib/python*/site-packages/nvidia/cu13/bin) \
  $(PYTHON) tests/cross/check.py --architectures
CUDA_CHECK := $(CROSS_CHECK) sm_80,sm_89,sm_90a,sm_100,sm_120,sm_120f
HIP_CHECK := $(CROSS_CHECK) gfx942,gfx950

KERNEL_OBJECTS := kernels/CMakeFiles/blockgemm_kernels.dir
NATIVE_OBJECTS = kernels/gpu/CMakeFiles/blockgemm_kernels_$(1).dir
PORTABLE_SAMPLE := $(KERNEL_OBJECTS)/gpu/PortableKernel_Packing__kMxfp4_.cu.o
# These steps are nearest to spilling.
TIGHT_SAMPLE := $(addprefix $(KERNEL_OBJECTS)/gpu/,load/pack.cu.o moe/gate.cu.o steps/rearrange.cu.o)
CUDA_SAMPLE := $(PORTABLE_SAMPLE) $(TIGHT_SAMPLE) \
  $(call NATIVE_OBJECTS,sm_90a)/WgmmaKernel_Packing__kLiftedMxfp4__Unit__kE4M3_.cu.o \
  $(call NATIVE_OBJECTS,sm_100)/PortableKernel_Packing__kPlainNvfp4_.cu.o \
  $(call NATIVE_OBJECTS,sm_120)/ScaledKernel_Packing__kNvfp4__Unit__kE2M1_.cu.o
HIP_SAMPLE := $(PORTABLE_SAMPLE) $(TIGHT_SAMPLE) $(KERNEL_OBJECTS)/gpu/steps/prepare.cu.o \
  $(KERNEL_OBJECTS)/gpu/ScaledKernel_Packing__kMxfp4__Unit__kE2M1_.cu.o

# The samples are named by path, and Ninja accepts any path that it once built. `cleandead` deletes
# what the build no longer makes, so that a renamed kernel fails here as it does in a fresh checkout.
cross-configure: .venv/cross.installed
	@deploy/setup.sh $(CROSS_PACKAGES)
	cmake -B build-cross-cuda -G Ninja -DBLOCKGEMM_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES=all
	cmake -B build-cross-hip -G Ninja -C cmake/debian-hip/cache.cmake
	ninja -C build-cross-cuda -t cleandead
	ninja -C build-cross-hip -t cleandead

cross: cross-configure
	$(call CROSS_BUILD,cuda) self_test
	$(CUDA_CHECK) build-cross-cuda/bin/tests/self_test
	$(call CROSS_BUILD,hip) self_test
	$(HIP_CHECK) build-cross-hip/bin/tests/self_test

cross-sample: cross-configure
	$(call CROSS_BUILD,cuda) $(CUDA_SAMPLE) $(KERNEL_OBJECTS)/gpu/multiply/cublaslt/library.cc.o
	$(CUDA_CHECK) $(addprefix build-cross-cuda/,$(CUDA_SAMPLE))
	$(call CROSS_BUILD,hip) $(HIP_SAMPLE) $(addprefix $(KERNEL_OBJECTS)/,gpu/vendor/hip/runtime.cc.o gpu/device.cc.o gpu/host/backend.cc.o)
	$(HIP_CHECK) $(addprefix build-cross-hip/,$(HIP_SAMPLE))
