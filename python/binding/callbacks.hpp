// A team, and its links, that call Python. Their users need not hold the GIL.
#pragma once

#include <memory>

#include "adapt.hpp"
#include "evenmoe/team.hpp"

namespace evenmoe::python {

/// `gather` takes (own bytes, seconds) to every rank's bytes; with 0 seconds it does not wait, and
/// gives zeros. `connect` takes a device's type and
/// index to a link like evenmoe.comm._group_link's. A missing peer is a TimeoutError.
std::shared_ptr<comm::Team> make_callback_team(std::shared_ptr<detail::StatusBoard> board, int size,
                                               nb::callable gather, nb::callable connect);

/// What the Python side of such a team needs to end its waits early.
void bind_status_board(nb::module_& module);

}  // namespace evenmoe::python
