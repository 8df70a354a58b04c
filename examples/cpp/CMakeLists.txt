# cmake -S examples/cpp -B build/example -DCMAKE_PREFIX_PATH=<where evenmoe is installed>
# cmake --build build/example && build/example/moe_layer
cmake_minimum_required(VERSION 3.25)
project(evenmoe_example LANGUAGES CXX)

find_package(evenmoe 0.1 REQUIRED)

add_executable(moe_layer moe_layer.cpp)
target_link_libraries(moe_layer PRIVATE evenmoe::evenmoe)

find_package(Threads REQUIRED)
add_executable(snippets snippets.cpp)
target_link_libraries(snippets PRIVATE evenmoe::evenmoe Threads::Threads)

# The kernels are compiled already: the host compiler and the CUDA runtime are all that is needed.
if(evenmoe_WITH_CUDA)
  target_compile_definitions(moe_layer PRIVATE WITH_CUDA)
  target_link_libraries(moe_layer PRIVATE CUDA::cudart_static)
endif()
