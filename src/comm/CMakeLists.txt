target_sources(evenmoe PRIVATE
  descriptors.cpp host_memory.cpp meeting.cpp symmetric.cpp thread_team.cpp)

if(EVENMOE_WITH_CUDA)
  target_sources(evenmoe PRIVATE
    cuda/driver.cpp cuda/gpu.cpp cuda/handles.cpp cuda/memory.cpp cuda/partition.cpp)
else()
  target_sources(evenmoe PRIVATE cuda/absent.cpp)
endif()
