if(NOT EVENMOE_WITH_CUDA)
  target_sources(evenmoe PRIVATE absent.cpp)
  return()
endif()

set(hopper_sources sm90/matmul_bf16.cu sm90/matmul_fp16.cu)
set(portable_sources
  block_view.cu
  combine.cu
  portable/matmul_bf16.cu
  portable/matmul_fp16.cu
  portable/matmul_fp32.cu
  route.cu
  sort.cu)
target_sources(evenmoe PRIVATE
  backend.cpp runtime.cpp sm90/tensor_maps.cpp ${hopper_sources} ${portable_sources})

# wgmma exists on sm_90a alone. Newer GPUs compile the portable kernels from the sm_90 PTX.
set_source_files_properties(${hopper_sources} TARGET_DIRECTORY evenmoe PROPERTIES
  COMPILE_OPTIONS "-gencode=arch=compute_90a,code=sm_90a")
set_source_files_properties(${portable_sources} TARGET_DIRECTORY evenmoe PROPERTIES
  COMPILE_OPTIONS "-gencode=arch=compute_80,code=sm_80;-gencode=arch=compute_90,code=[sm_90,compute_90]")
target_compile_options(evenmoe PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
target_link_libraries(evenmoe PRIVATE CUDA::cudart_static)
