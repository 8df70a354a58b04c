find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# Before Python 3.12, nanobind serves the stable ABI only with its runtime in a package of its own.
if(EVENMOE_ABI3)
  set(abi BACKEND_MODULE nanobind_backend STABLE_ABI_VERSION 3.11)
endif()
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_core NB_SUPPRESS_WARNINGS ${abi} ${sources})
target_link_libraries(_core PRIVATE evenmoe::evenmoe)
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR}/src)
evenmoe_set_warnings(_core)
evenmoe_precompile(_core <nanobind/nanobind.h>)
if(LINUX)
  # One export keeps our static CUDA runtime, and our copies of templates, apart from PyTorch's.
  set(exports ${CMAKE_CURRENT_BINARY_DIR}/exports.map)
  file(CONFIGURE OUTPUT ${exports} CONTENT "{ global: PyInit__core; local: *; };\n")
  target_link_options(_core PRIVATE LINKER:--version-script=${exports})
endif()

set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/../torch/lib")  # For libgomp.

# Outside a wheel: `cmake --install build --component python --prefix python`.
if(NOT SKBUILD)
  set(on_request EXCLUDE_FROM_ALL)
endif()
install(TARGETS _core LIBRARY DESTINATION evenmoe COMPONENT python ${on_request})
