find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
list(FILTER sources EXCLUDE REGEX "_cuda_test.cpp$")
add_executable(evenmoe_tests ${sources})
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
