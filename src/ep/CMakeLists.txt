file(GLOB sources CONFIGURE_DEPENDS *.cpp collective/*.cpp cpu/*.cpp latency/*.cpp symmetric/*.cpp)
target_sources(evenmoe PRIVATE ${sources})
# A weighted sum rounds its products, on every device alike.
set_source_files_properties(cpu/combine.cpp TARGET_DIRECTORY evenmoe PROPERTIES
  COMPILE_OPTIONS -ffp-contract=off)

if(EVENMOE_WITH_CUDA)
  target_sources(evenmoe PRIVATE cuda/executor.cpp)
  evenmoe_add_portable_kernels(
    cuda/barrier.cu cuda/combine.cu cuda/delivery.cu cuda/dispatch.cu cuda/latency.cu
    cuda/packets.cu cuda/plan.cu cuda/replicas.cu)
else()
  target_sources(evenmoe PRIVATE cuda/absent.cpp)
endif()
