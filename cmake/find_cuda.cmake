# Sets EVENMOE_WITH_CUDA. If so, enables the language and sets EVENMOE_CUBINS and EVENMOE_PTX.
include(${CMAKE_CURRENT_LIST_DIR}/architectures.cmake)

set(oldest_cuda 12.8)
set(without_cuda "For a CPU-only build, set EVENMOE_CUDA=OFF: in the environment for pip and make, \
or with -D for cmake.")

# As CMake has it for CUDAARCHS, the environment gives the cache its first value.
set(requested "${CMAKE_CUDA_ARCHITECTURES}")
foreach(name CMAKE_CUDA_ARCHITECTURES CUDAARCHS TORCH_CUDA_ARCH_LIST)
  if(NOT requested)
    set(requested "$ENV{${name}}")
  endif()
endforeach()
if(NOT requested)
  set(requested 80-real 90)  # Newer GPUs compile the PTX.
elseif(PROJECT_IS_TOP_LEVEL)
  set(CMAKE_CUDA_ARCHITECTURES "${requested}" CACHE STRING "The GPUs to compile for")
endif()
# Each source names its own targets: see src/cuda/CMakeLists.txt.
set(CMAKE_CUDA_ARCHITECTURES OFF)

set(EVENMOE_WITH_CUDA OFF)
if(EVENMOE_CUDA STREQUAL "AUTO")
  if(NOT CMAKE_CUDA_COMPILER)
    unset(CMAKE_CUDA_COMPILER CACHE)  # It may have been installed since the last search.
  endif()
  # An architecture that nvcc does not know would fail the check, and we may leave it out.
  set(cudaarchs "$ENV{CUDAARCHS}")
  unset(ENV{CUDAARCHS})
  include(CheckLanguage)
  check_language(CUDA)
  set(ENV{CUDAARCHS} "${cudaarchs}")
  if(CMAKE_CUDA_COMPILER)
    set(EVENMOE_WITH_CUDA ON)
  else()
    # check_language() does not tell a compiler that is missing from one that fails.
    separate_arguments(nvcc UNIX_COMMAND "$ENV{CUDACXX} nvcc")
    list(GET nvcc 0 nvcc)
    find_program(failing_nvcc "${nvcc}" NO_CACHE)
    if(failing_nvcc)
      message(FATAL_ERROR "evenmoe: ${failing_nvcc} cannot compile a program. The kernels need "
        "CUDA ${oldest_cuda} or later, and a host compiler that it supports. EVENMOE_CUDA=ON shows "
        "its error. ${without_cuda}")
    endif()
    message(STATUS "evenmoe: nvcc was not found, so this build is CPU-only")
  endif()
elseif(EVENMOE_CUDA)
  set(EVENMOE_WITH_CUDA ON)
endif()
if(NOT EVENMOE_WITH_CUDA)
  return()
endif()

set(CMAKE_CUDA_RUNTIME_LIBRARY None)
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS oldest_cuda)
  message(FATAL_ERROR "evenmoe: the kernels need CUDA ${oldest_cuda} or later, and "
    "${CMAKE_CUDA_COMPILER} is ${CMAKE_CUDA_COMPILER_VERSION}. Set CUDACXX to a newer nvcc, and "
    "delete the build folder. ${without_cuda}")
endif()
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_EXTENSIONS OFF)
if(CMAKE_VERSION VERSION_LESS 3.25.2)  # Debian 12's does not know nvcc's flag yet.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
endif()
# The runtime must be this nvcc's, and CMake would prefer another toolkit's in the system's folders.
list(PREPEND CMAKE_LIBRARY_PATH ${CMAKE_CUDA_HOST_IMPLICIT_LINK_DIRECTORIES})
find_package(CUDAToolkit REQUIRED)

execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known
  COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[0-9]+" known "${known}")
evenmoe_choose_architectures("${requested}" "${known}" "${CMAKE_CUDA_ARCHITECTURES_NATIVE}")
message(STATUS "evenmoe: machine code for [${EVENMOE_CUBINS}], PTX for [${EVENMOE_PTX}]")
