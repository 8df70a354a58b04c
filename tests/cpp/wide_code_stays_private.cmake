# An inline function emitted by an AVX object is a weak symbol. The linker may keep that copy for
# the whole program, which then crashes on older processors, and on no machine that has AVX.
list(FILTER OBJECTS INCLUDE REGEX "cpu/isa/")
if(NOT OBJECTS)
  message(FATAL_ERROR "found no object of src/cpu/isa")
endif()
foreach(object IN LISTS OBJECTS)
  execute_process(COMMAND ${NM} -C ${object} OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "[0-9a-f]+ W [^\n]+" weak "${symbols}")
  list(FILTER weak EXCLUDE REGEX "__clang_call_terminate")
  if(weak)
    message(FATAL_ERROR "${object} emits functions that other objects may share: ${weak}")
  endif()
endforeach()
