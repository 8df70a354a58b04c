#pragma once

#include <sstream>
#include <string>

namespace evenmoe::detail {

/// Prints its arguments one after the other.
template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

}  // namespace evenmoe::detail
