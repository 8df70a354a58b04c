cmake_minimum_required(VERSION 3.25)
project(evenmoe VERSION 0.1.0 LANGUAGES CXX)

set(EVENMOE_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO (if nvcc is found)")
option(EVENMOE_PYTHON "Build the Python extension" OFF)
option(EVENMOE_TESTS "Build the C++ tests" OFF)
option(EVENMOE_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(GNUInstallDirs)
include(cmake/warnings.cmake)
include(cmake/find_cuda.cmake)

file(GLOB sources CONFIGURE_DEPENDS src/core/*.cpp src/layer/*.cpp src/ops/*.cpp)
add_library(evenmoe STATIC ${sources})
add_library(evenmoe::evenmoe ALIAS evenmoe)
target_compile_features(evenmoe PUBLIC cxx_std_20)
target_compile_definitions(evenmoe PRIVATE EVENMOE_VERSION="${PROJECT_VERSION}")
target_include_directories(evenmoe
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
         $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  PRIVATE src)
evenmoe_set_warnings(evenmoe)

add_subdirectory(src/comm)
add_subdirectory(src/cpu)
add_subdirectory(src/cuda)
add_subdirectory(src/ep)

if(EVENMOE_PYTHON)
  add_subdirectory(python/binding)
endif()
if(EVENMOE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
if(NOT SKBUILD)
  include(cmake/install.cmake)
endif()
