set(cpu_sources
  cpu/barrier.cpp cpu/combine.cpp cpu/dispatch.cpp cpu/executor.cpp cpu/plan.cpp cpu/replicas.cpp)
target_sources(evenmoe PRIVATE
  buffer.cpp call.cpp collective_transport.cpp loans.cpp lookout.cpp replicas.cpp resources.cpp
  roll_call.cpp routes.cpp state.cpp symmetric_transport.cpp tokens.cpp ${cpu_sources})
# A weighted sum rounds its products, on every device alike.
set_source_files_properties(cpu/combine.cpp TARGET_DIRECTORY evenmoe PROPERTIES
  COMPILE_OPTIONS -ffp-contract=off)

if(EVENMOE_WITH_CUDA)
  target_sources(evenmoe PRIVATE cuda/executor.cpp)
  evenmoe_add_portable_kernels(
    cuda/barrier.cu cuda/elementwise/combine.cu cuda/dispatch.cu cuda/parcels.cu cuda/plan.cu cuda/replicas.cu)
else()
  target_sources(evenmoe PRIVATE cuda/absent.cpp)
endif()
