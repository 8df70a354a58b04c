if(NOT EVENMOE_WITH_CUDA)
  target_sources(evenmoe PRIVATE absent.cpp)
  return()
endif()

# wgmma exists on sm_90a alone.
function(evenmoe_add_hopper_kernels)
  target_sources(evenmoe PRIVATE ${ARGN})
  set_source_files_properties(${ARGN} TARGET_DIRECTORY evenmoe PROPERTIES
    COMPILE_OPTIONS "-gencode=arch=compute_90a,code=sm_90a")
endfunction()

# Newer GPUs compile these from the sm_90 PTX.
function(evenmoe_add_portable_kernels)
  target_sources(evenmoe PRIVATE ${ARGN})
  set_source_files_properties(${ARGN} TARGET_DIRECTORY evenmoe PROPERTIES COMPILE_OPTIONS
    "-gencode=arch=compute_80,code=sm_80;-gencode=arch=compute_90,code=[sm_90,compute_90]")
endfunction()

target_sources(evenmoe PRIVATE backend.cpp runtime.cpp sm90/tensor_maps.cpp)
evenmoe_add_hopper_kernels(sm90/matmul_bf16.cu sm90/matmul_fp16.cu sm90/weight_gradient.cu)
evenmoe_add_portable_kernels(activation_backward.cu block_view.cu combine.cu route.cu
  route_backward.cu small_gradients.cu sort.cu portable/weight_gradient.cu
  portable/matmul_bf16.cu portable/matmul_fp16.cu portable/matmul_fp32.cu)
target_compile_options(evenmoe PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
target_link_libraries(evenmoe PRIVATE CUDA::cudart_static)
