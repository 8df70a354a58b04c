# Kernel choice is in every build, and an absent.cpp stands in for the rest of its folder.
file(GLOB_RECURSE choice CONFIGURE_DEPENDS families.cpp family.cpp)
file(GLOB_RECURSE absent CONFIGURE_DEPENDS absent.cpp)
if(NOT EVENMOE_WITH_CUDA)
  target_sources(evenmoe PRIVATE ${choice} ${absent})
  return()
endif()

# wgmma exists on sm_90a alone.
function(evenmoe_add_hopper_kernels)
  target_sources(evenmoe PRIVATE ${ARGN})
  set_source_files_properties(${ARGN} TARGET_DIRECTORY evenmoe PROPERTIES
    COMPILE_OPTIONS "-gencode=arch=compute_90a,code=sm_90a")
endfunction()

# Newer GPUs compile these from the sm_90 PTX.
function(evenmoe_add_portable_kernels)
  target_sources(evenmoe PRIVATE ${ARGN})
  set_source_files_properties(${ARGN} TARGET_DIRECTORY evenmoe PROPERTIES COMPILE_OPTIONS
    "-gencode=arch=compute_80,code=sm_80;-gencode=arch=compute_90,code=[sm_90,compute_90]")
endfunction()

file(GLOB_RECURSE host CONFIGURE_DEPENDS *.cpp)
list(REMOVE_ITEM host ${absent})
file(GLOB hopper CONFIGURE_DEPENDS sm90/*.cu)
file(GLOB_RECURSE portable CONFIGURE_DEPENDS *.cu)
list(REMOVE_ITEM portable ${hopper})
target_sources(evenmoe PRIVATE ${host})
evenmoe_add_hopper_kernels(${hopper})
evenmoe_add_portable_kernels(${portable})
target_compile_options(evenmoe PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
if(EVENMOE_COMPUTE_SANITIZER)
  target_compile_definitions(evenmoe PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:EVENMOE_COMPUTE_SANITIZER>)
endif()
target_link_libraries(evenmoe PRIVATE CUDA::cudart_static)
