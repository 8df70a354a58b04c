// A team's board, its stalled waits, and Ctrl-C.
#include "comm/bootstrap/status_board.hpp"

#include <nanobind/stl/set.h>

#include <csignal>

#include "arguments.hpp"

namespace evenmoe::python {
namespace {

using detail::RankStatus;
using detail::Stall;
using detail::StatusBoard;
using detail::WaitSite;
using RawStatus = std::tuple<std::string, std::vector<std::pair<int, nb::bytes>>, bool, int, int,
                             std::string, std::uint64_t, std::uint64_t>;

/// A reason is bytes, since it may have been cut in the middle of a character.
RawStatus status_of(const StatusBoard& board, int rank) {
  const RankStatus status = board.status(rank);
  std::vector<std::pair<int, nb::bytes>> quit;
  quit.reserve(status.quit.size());
  for (const auto& [site, why] : status.quit)
    quit.emplace_back(site, nb::bytes(why.data(), why.size()));
  return {status.process,   quit,        status.failed, status.awaits, status.site,
          status.site_name, status.wait, status.checks};
}

void set_status(StatusBoard& board, int rank, const RawStatus& raw) {
  const auto& [process, quit, failed, awaits, site, site_name, wait, checks] = raw;
  RankStatus status{process, {}, failed, awaits, site, site_name, wait, checks};
  for (const auto& [where, why] : quit) status.quit[where] = {why.c_str(), why.size()};
  board.set_status(rank, std::move(status));
}

void (*python_handler)(int) = nullptr;

void on_interrupt(int signal) {
  detail::interrupt_stalled_waits();
  python_handler(signal);
}

/// Python only notes the signal, and its thread may be blocked on a GPU or in Gloo. A handler that
/// the program sets later replaces this one too.
void hear_interrupts() {
  struct sigaction action{};
  sigaction(SIGINT, nullptr, &action);
  if ((action.sa_flags & SA_SIGINFO) != 0 || action.sa_handler == SIG_DFL ||
      action.sa_handler == SIG_IGN || action.sa_handler == on_interrupt) {
    return;
  }
  // Any other than the first may be a third party's, which passes the signal on to this one.
  if (python_handler != nullptr && action.sa_handler != python_handler) return;
  python_handler = std::exchange(action.sa_handler, on_interrupt);
  sigaction(SIGINT, &action, nullptr);
}

void run_signal_handlers() {
  if (!nb::is_alive()) return;
  const nb::gil_scoped_acquire lock;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

}  // namespace

void bind_status_board(nb::module_& module) {
  nb::class_<WaitSite>(module, "WaitSite").def("give_up", &WaitSite::give_up);
  nb::class_<StatusBoard>(module, "StatusBoard")
      .def("take_wanted", &StatusBoard::take_wanted)
      .def("status", &status_of)
      .def("set_status", &set_status)
      .def("has_ended", &StatusBoard::has_ended)
      .def("bootstrap_site", &StatusBoard::bootstrap_site)
      .def("leave", [](StatusBoard& self, const std::string& reason,
                       bool failed) { self.quit(RankStatus::kEverywhere, reason, failed); })
      .def("rejoin", [](StatusBoard& self) {
        RankStatus status = self.status(self.rank);
        status.quit.erase(RankStatus::kEverywhere);
        self.set_status(self.rank, std::move(status));
      });
  nb::class_<Stall>(module, "Stall")
      .def(nb::init<std::shared_ptr<WaitSite>, std::uint64_t>())
      .def("check", [](Stall& self, const std::vector<int>& missing, bool moving) {
        if (const auto diagnosis = self.check(missing, {}, moving)) throw Error(diagnosis->error);
      });
  module.def("process_board", [](int rank) {
    auto board = std::make_shared<StatusBoard>(rank);
    board->set_status(rank, {.process = detail::this_process()});
    return board;
  });
  module.def("interrupts", &Stall::interrupts);
  module.def("hear_interrupts", &hear_interrupts);
  detail::set_interrupt_check(run_signal_handlers);
}

}  // namespace evenmoe::python
