find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_core NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(_core PRIVATE evenmoe::evenmoe)
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR}/src)
evenmoe_set_warnings(_core)
if(LINUX)
  # One export keeps our static CUDA runtime, and our copies of templates, apart from PyTorch's.
  set(exports ${CMAKE_CURRENT_BINARY_DIR}/exports.map)
  file(CONFIGURE OUTPUT ${exports} CONTENT "{ global: PyInit__core; local: *; };\n")
  target_link_options(_core PRIVATE LINKER:--version-script=${exports})
endif()

# Outside a wheel: `cmake --install build --component python --prefix python`.
if(NOT SKBUILD)
  set(on_request EXCLUDE_FROM_ALL)
endif()
install(TARGETS _core LIBRARY DESTINATION evenmoe COMPONENT python ${on_request})
