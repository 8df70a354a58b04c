find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
list(FILTER sources EXCLUDE REGEX "_cuda_test.cpp$")
# The MPI stub stands in for a build without MPI.
add_executable(evenmoe_tests ${sources} ${PROJECT_SOURCE_DIR}/src/comm/links/no_mpi.cpp)
if(EVENMOE_WITH_CUDA)  # They need the toolkit's headers, but no GPU.
  target_sources(evenmoe_tests PRIVATE symmetric_cuda_test.cpp symmetric_fake_driver.cpp)
  target_include_directories(evenmoe_tests SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
endif()
target_include_directories(evenmoe_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(evenmoe_tests PRIVATE evenmoe::evenmoe GTest::gtest_main)
target_compile_options(evenmoe_tests PRIVATE -O1)
evenmoe_set_warnings(evenmoe_tests)
gtest_discover_tests(evenmoe_tests DISCOVERY_MODE PRE_TEST)

add_test(NAME Cpu.WideCodeStaysPrivate
  COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} "-DOBJECTS=$<TARGET_OBJECTS:evenmoe>"
          -P ${CMAKE_CURRENT_SOURCE_DIR}/wide_code_stays_private.cmake)

if(EVENMOE_WITH_MPI AND MPIEXEC_EXECUTABLE)
  add_executable(evenmoe_rank_tests collective_ranks.cpp)
  target_include_directories(evenmoe_rank_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(evenmoe_rank_tests PRIVATE evenmoe::mpi GTest::gtest)
  target_compile_options(evenmoe_rank_tests PRIVATE -O1)
  evenmoe_set_warnings(evenmoe_rank_tests)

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
    foreach(suite Collectives Desertion)
      add_test(NAME Ranks.${suite}.${backend}
        COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} 4 $<TARGET_FILE:evenmoe_rank_tests>
                --gtest_brief=1 --gtest_filter=${suite}.* ${backend})
      set_tests_properties(Ranks.${suite}.${backend} PROPERTIES
        ENVIRONMENT "${environment}" SKIP_RETURN_CODE 77 TIMEOUT 240 RESOURCE_LOCK mpirun)
    endforeach()
  endforeach()
endif()
