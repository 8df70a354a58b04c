find_package(GTest REQUIRED)
include(GoogleTest)

function(evenmoe_add_tests target)
  add_executable(${target} ${ARGN})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  if(NOT EVENMOE_SANITIZE MATCHES "thread")  # Worth its time for the matmuls' references.
    target_compile_options(${target} PRIVATE -O1)
  endif()
  evenmoe_set_warnings(${target})
endfunction()

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
list(FILTER sources EXCLUDE REGEX "_cuda_test.cpp$")
if(EVENMOE_SANITIZE MATCHES "thread")  # The other tests start no threads but OpenMP's.
  list(FILTER sources INCLUDE REGEX "/(collective|ep|symmetric|team)_[^/]*$")
endif()
# The MPI stub stands in for a build without MPI.
evenmoe_add_tests(evenmoe_tests ${sources} ${PROJECT_SOURCE_DIR}/src/comm/links/no_mpi.cpp)
if(EVENMOE_WITH_CUDA)  # They need the toolkit's headers, but no GPU.
  file(GLOB sources CONFIGURE_DEPENDS *_cuda_test.cpp *_fake_driver.cpp)
  target_sources(evenmoe_tests PRIVATE ${sources})
  target_include_directories(evenmoe_tests SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
endif()
target_link_libraries(evenmoe_tests PRIVATE evenmoe::evenmoe GTest::gtest_main)
evenmoe_precompile(evenmoe_tests <gtest/gtest.h> <random>)
gtest_discover_tests(evenmoe_tests DISCOVERY_MODE PRE_TEST)

add_test(NAME Cpu.WideCodeStaysPrivate
  COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} "-DOBJECTS=$<TARGET_OBJECTS:evenmoe>"
          -P ${CMAKE_CURRENT_SOURCE_DIR}/wide_code_stays_private.cmake)

evenmoe_add_tests(evenmoe_rank_tests collective_ranks.cpp)
target_link_libraries(evenmoe_rank_tests PRIVATE evenmoe::mpi GTest::gtest)
add_test(NAME Ranks.threads COMMAND evenmoe_rank_tests --gtest_brief=1 threads)

if(EVENMOE_WITH_MPI AND MPIEXEC_EXECUTABLE)
  # Open MPI: as root, on few cores, on this host alone, and a rank that gave up may just exit.
  set(environment OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
    OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
    OMPI_MCA_hwloc_base_binding_policy=none OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader
    OMPI_MCA_btl_vader_single_copy_mechanism=none OMPI_MCA_oob_tcp_if_include=lo
    OMPI_MCA_plm_rsh_agent=false OMPI_MCA_orte_allowed_exit_without_sync=1
    OMPI_MCA_async_mpi_finalize=1 OMP_NUM_THREADS=1)
  set(backends mpi)
  if(EVENMOE_WITH_CUDA)
    list(APPEND backends mpi-cuda)
  endif()
  if(EVENMOE_WITH_NCCL)
    list(APPEND backends nccl)
  endif()
  foreach(backend ${backends})
    foreach(suite Collectives LostRank)
      add_test(NAME Ranks.${suite}.${backend}
        COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} 4 $<TARGET_FILE:evenmoe_rank_tests>
                --gtest_brief=1 --gtest_filter=${suite}.* ${backend})
      set_tests_properties(Ranks.${suite}.${backend} PROPERTIES
        ENVIRONMENT "${environment}" SKIP_RETURN_CODE 77 TIMEOUT 240 RESOURCE_LOCK mpirun)
    endforeach()
  endforeach()

  evenmoe_add_tests(evenmoe_mpi_tests mpi_rules.cpp)
  target_link_libraries(evenmoe_mpi_tests PRIVATE evenmoe::mpi MPI::MPI_CXX GTest::gtest)
  add_test(NAME Ranks.MpiRules
    COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} 2 $<TARGET_FILE:evenmoe_mpi_tests>
            --gtest_brief=1)
  set_tests_properties(Ranks.MpiRules PROPERTIES
    ENVIRONMENT "${environment}" TIMEOUT 240 RESOURCE_LOCK mpirun)
endif()
