# Which GPUs the kernels are compiled for.

# Reads `requested`, in CMake's spelling (80;90a-real) or PyTorch's (8.0 9.0a+PTX), and sets
# EVENMOE_CUBINS and EVENMOE_PTX to the architectures that get machine code and PTX, in rising
# order. `known` lists those that nvcc can compile for, and `native` this machine's.
function(evenmoe_choose_architectures requested known native)
  set(origin "CMAKE_CUDA_ARCHITECTURES, CUDAARCHS or TORCH_CUDA_ARCH_LIST")
  list(SORT known COMPARE NATURAL)
  set(major ${known})
  list(FILTER major INCLUDE REGEX "0$")
  list(GET major -1 newest)

  # The names that stand for lists.
  list(TRANSFORM known APPEND -real OUTPUT_VARIABLE named_all)
  list(TRANSFORM major APPEND -real OUTPUT_VARIABLE named_all-major)
  list(APPEND named_all ${newest}-virtual)
  list(APPEND named_all-major ${newest}-virtual)
  set(named_native ${native})
  set(named_Pascal 6.0 6.1+PTX)
  set(named_Volta 7.0+PTX)
  set(named_Turing 7.5+PTX)
  set(named_Ampere 8.0 8.6+PTX)
  set(named_Ada 8.9+PTX)
  set(named_Hopper 9.0+PTX)
  set(named_Blackwell 10.0 12.0+PTX)

  string(REGEX MATCHALL "[^;, ]+" words "${requested}")
  set(entries "")
  foreach(word IN LISTS words)
    if(word STREQUAL "native" AND NOT native MATCHES "^[0-9]")
      message(FATAL_ERROR "evenmoe: the architecture 'native' needs a GPU, and none was found. "
        "Name one, such as 90, in ${origin}.")
    elseif(DEFINED named_${word})
      list(APPEND entries ${named_${word}})
    else()
      list(APPEND entries ${word})
    endif()
  endforeach()

  # The suffixes a and f unlock instructions that only Hopper's kernels use, and they ask for it.
  set(cubins "")
  set(ptx "")
  set(too_old "")
  foreach(entry IN LISTS entries)
    if(NOT entry MATCHES "^([0-9]+\\.[0-9]|[0-9][0-9]+)[af]?(\\+PTX|-real|-virtual)?$")
      message(FATAL_ERROR "evenmoe: expected an architecture such as 80, 90a-real, 8.0 or 9.0+PTX "
        "in ${origin}, got '${entry}'")
    endif()
    string(REPLACE "." "" number ${CMAKE_MATCH_1})
    if(number LESS 80)
      list(APPEND too_old sm_${number})
      continue()
    elseif(NOT number IN_LIST known)
      message(FATAL_ERROR "evenmoe: this nvcc cannot compile for sm_${number}. Take '${entry}' out "
        "of ${origin}, or set CUDACXX to an nvcc that knows it.")
    endif()
    if(NOT entry MATCHES "-virtual$")
      list(APPEND cubins ${number})
    endif()
    # A bare 90 means both to CMake, and a bare 9.0 no PTX to PyTorch.
    if(entry MATCHES "^[0-9]+[af]?$|-virtual$|PTX$")
      list(APPEND ptx ${number})
    endif()
  endforeach()

  if(NOT cubins AND NOT ptx)
    message(FATAL_ERROR "evenmoe: the kernels need sm_80 or later, and only '${requested}' is asked "
      "for. Add 80 or later to ${origin}, or set EVENMOE_CUDA=OFF for a CPU-only build.")
  elseif(too_old)
    list(REMOVE_DUPLICATES too_old)
    list(JOIN too_old ", " too_old)
    message(STATUS "evenmoe: leaving out ${too_old}, since the kernels need sm_80 or later")
  endif()
  foreach(kind cubins ptx)
    list(REMOVE_DUPLICATES ${kind})
    list(SORT ${kind} COMPARE NATURAL)
  endforeach()
  set(EVENMOE_CUBINS "${cubins}" PARENT_SCOPE)
  set(EVENMOE_PTX "${ptx}" PARENT_SCOPE)
endfunction()
