# With EVENMOE_SANITIZE, everything is instrumented, and the first finding fails the program.
if(EVENMOE_SANITIZE)
  if(EVENMOE_WITH_CUDA)
    message(FATAL_ERROR "evenmoe: EVENMOE_SANITIZE needs EVENMOE_CUDA to be OFF")
  endif()
  add_compile_options(-fsanitize=${EVENMOE_SANITIZE} -fno-sanitize-recover=all -g1)
  # That check needs a pipe, so it accuses every object of a process that is out of descriptors.
  add_compile_options(-fno-sanitize=vptr)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${EVENMOE_SANITIZE})
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # The vector code has so many accesses that inlining their checks takes minutes.
    add_compile_options(--param=asan-instrumentation-with-call-threshold=0 -fno-var-tracking)
  endif()
endif()
