find_package(GTest REQUIRED)
include(GoogleTest)

add_executable(evenmoe_tests
  backward_test.cpp
  choose_kernel_test.cpp
  cpu_matmul_test.cpp
  ep_test.cpp
  errors_test.cpp
  experts_test.cpp
  layout_test.cpp
  mma_test.cpp
  symmetric_test.cpp
  team_test.cpp
  tensor_test.cpp)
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
