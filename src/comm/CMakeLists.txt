target_sources(evenmoe PRIVATE
  descriptors.cpp host_memory.cpp meeting.cpp symmetric.cpp thread_team.cpp cuda/absent.cpp)
