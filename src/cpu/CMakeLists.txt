find_package(OpenMP REQUIRED COMPONENTS CXX)
target_link_libraries(evenmoe PRIVATE OpenMP::OpenMP_CXX)
