find_package(OpenMP REQUIRED COMPONENTS CXX)
target_link_libraries(evenmoe PRIVATE OpenMP::OpenMP_CXX)

# GCC keeps omp.h in a folder of its own. Naming it last changes nothing for GCC, and lets
# clang-tidy and clangd parse these files from the compile commands.
find_path(EVENMOE_OMP_FOLDER omp.h PATHS ${CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES} NO_DEFAULT_PATH)
mark_as_advanced(EVENMOE_OMP_FOLDER)
if(EVENMOE_OMP_FOLDER)
  target_compile_options(evenmoe PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-idirafter${EVENMOE_OMP_FOLDER}>)
endif()

# Compiles the vector code for one instruction set. It is optimised in every kind of build, since
# only inlining keeps shared helpers out of these objects; and the source says where to fuse a
# multiply and an add, so that every shape of register tile rounds alike.
function(evenmoe_add_isa source)
  set(level -O2)
  if(EVENMOE_SANITIZE)
    set(level -O1)
  endif()
  target_sources(evenmoe PRIVATE ${source})
  set_property(SOURCE ${source} TARGET_DIRECTORY evenmoe
    APPEND PROPERTY COMPILE_OPTIONS ${level} -ffp-contract=off ${ARGN})
  set_property(SOURCE ${source} TARGET_DIRECTORY evenmoe PROPERTY SKIP_PRECOMPILE_HEADERS ON)
endfunction()

evenmoe_add_isa(isa/generic.cpp)
# TSan watches the ranks, which are the same for every instruction set.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$" AND NOT EVENMOE_SANITIZE MATCHES thread)
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512vl -mavx512dq)
  evenmoe_add_isa(isa/avx2.cpp ${avx2})
  evenmoe_add_isa(isa/avx512.cpp ${avx512})
  evenmoe_add_isa(isa/avx512_bf16.cpp ${avx512} -mavx512bf16)
  target_sources(evenmoe PRIVATE processor_x86.cpp)
else()
  target_sources(evenmoe PRIVATE processor_other.cpp)
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp)
list(FILTER sources EXCLUDE REGEX "^(isa/|processor_)")
target_sources(evenmoe PRIVATE ${sources})
