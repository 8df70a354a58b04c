# Most files compile in less time than the standard headers take to parse. It is an option, since
# ccache and clang's tools need settings of their own for GCC's precompiled headers.
function(evenmoe_precompile target)
  if(EVENMOE_PRECOMPILE)
    target_precompile_headers(${target} PRIVATE <algorithm> <array> <atomic> <bit> <chrono> <cmath>
      <condition_variable> <functional> <map> <memory> <mutex> <numeric> <optional> <span> <sstream>
      <string> <thread> <vector> ${ARGN})
  endif()
endfunction()
