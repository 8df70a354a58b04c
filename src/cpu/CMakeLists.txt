find_package(OpenMP REQUIRED COMPONENTS CXX)
target_link_libraries(evenmoe PRIVATE OpenMP::OpenMP_CXX)
target_sources(evenmoe PRIVATE backend.cpp route.cpp sort.cpp)
