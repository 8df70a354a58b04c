# Kernel choice is in every build, and an absent.cpp stands in for the rest of its folder.
file(GLOB_RECURSE choice CONFIGURE_DEPENDS checks.cpp families.cpp family.cpp tiles.cpp)
file(GLOB_RECURSE absent CONFIGURE_DEPENDS absent.cpp)
if(NOT EVENMOE_WITH_CUDA)
  target_sources(evenmoe PRIVATE ${choice} ${absent})
  return()
endif()

# Compiles them for every architecture that is asked for.
function(evenmoe_add_portable_kernels)
  list(TRANSFORM EVENMOE_CUBINS REPLACE ".+" "-gencode=arch=compute_\\0,code=sm_\\0")
  list(TRANSFORM EVENMOE_PTX REPLACE ".+" "-gencode=arch=compute_\\0,code=compute_\\0")
  target_sources(evenmoe PRIVATE ${ARGN})
  set_property(SOURCE ${ARGN} TARGET_DIRECTORY evenmoe
    APPEND PROPERTY COMPILE_OPTIONS ${EVENMOE_CUBINS} ${EVENMOE_PTX})
endfunction()

file(GLOB_RECURSE portable CONFIGURE_DEPENDS *.cu)
file(GLOB_RECURSE host CONFIGURE_DEPENDS *.cpp)
file(GLOB_RECURSE hopper CONFIGURE_DEPENDS sm90/*.cu)
file(GLOB_RECURSE hopper_host CONFIGURE_DEPENDS sm90/*.cpp)
list(REMOVE_ITEM portable ${hopper})
list(REMOVE_ITEM host ${hopper_host} ${choice} ${absent})
list(REMOVE_ITEM hopper_host ${choice} ${absent})

# wgmma exists on sm_90a alone.
if(90 IN_LIST EVENMOE_CUBINS)
  target_sources(evenmoe PRIVATE ${hopper} ${hopper_host})
  set_property(SOURCE ${hopper} TARGET_DIRECTORY evenmoe
    APPEND PROPERTY COMPILE_OPTIONS -gencode=arch=compute_90a,code=sm_90a)
else()
  target_sources(evenmoe PRIVATE sm90/absent.cpp)
endif()
list(FILTER portable EXCLUDE REGEX /token/[^/]*$)
evenmoe_add_portable_kernels(${portable})
# The token kernel knows Hopper by the suffix.
function(evenmoe_add_token_kernel)
  list(TRANSFORM EVENMOE_CUBINS REPLACE ^90$ 90a)
  evenmoe_add_portable_kernels(token/matmul.cu)
endfunction()
evenmoe_add_token_kernel()
target_sources(evenmoe PRIVATE ${host} ${choice})

list(JOIN EVENMOE_CUBINS , cubins)
list(JOIN EVENMOE_PTX , ptx)
set_property(SOURCE common/runtime.cpp TARGET_DIRECTORY evenmoe
  APPEND PROPERTY COMPILE_DEFINITIONS EVENMOE_CUBINS=${cubins} EVENMOE_PTX=${ptx})
target_compile_options(evenmoe PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
if(EVENMOE_COMPUTE_SANITIZER)
  target_compile_definitions(evenmoe PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:EVENMOE_COMPUTE_SANITIZER>)
endif()
if(EVENMOE_SMALL_GPU)
  set_property(SOURCE backend.cpp TARGET_DIRECTORY evenmoe
    APPEND PROPERTY COMPILE_DEFINITIONS EVENMOE_SMALL_GPU)
endif()
# Ahead of NCCL's folder, which may hold another toolkit's headers too.
target_include_directories(evenmoe SYSTEM BEFORE PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(evenmoe PRIVATE CUDA::cudart_static)
