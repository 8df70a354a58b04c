// A rank that offers a descriptor listens on a socket with a random name in the abstract namespace,
// which leaves no file behind. A thread answers its callers while the rank itself calls on its
// peers, one at a time. So no wait depends on another, and a rank has at most one descriptor in
// flight, however large the team. Threads of one process need no socket.
#include "comm/memory/descriptors.hpp"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <exception>
#include <optional>
#include <thread>

#include "comm/bootstrap/deadline.hpp"

namespace evenmoe::detail {
namespace {

using Token = std::array<std::uint64_t, 2>;

struct Identity {
  HostId host{};
  Token token{};  ///< Tells processes apart, even if they have the same pid.
  pid_t pid = 0;
  uid_t user = 0;
  ino_t network = 0;

  friend bool operator==(const Identity&, const Identity&) = default;
};

struct Offer {
  Token socket{};
  int descriptor = -1;  ///< In the rank's own process.
};

Token random_token() {
  Token token{};
  if (getentropy(token.data(), sizeof(token)) != 0) throw_errno("getentropy");
  return token;
}

Identity identify() {
  static const Token token = random_token();
  return {.host = this_host(),
          .token = token,
          .pid = getpid(),
          .user = geteuid(),
          .network = this_network()};
}

void check_neighbours(std::span<const Identity> team) {
  for (std::size_t rank = 1; rank < team.size(); ++rank) {
    if (team[rank].host != team[0].host) {
      throw Error(ErrorCode::kUnavailable,
                  concat("memory shared by file descriptor needs all ranks on one host, and rank ",
                         rank, " is not on rank 0's"));
    }
    if (team[rank].user != team[0].user) {
      throw Error(ErrorCode::kUnavailable,
                  concat("memory is shared only within one user id, and rank ", rank, " has ",
                         team[rank].user, " where rank 0 has ", team[0].user));
    }
  }
}

/// Whether the kernel vouches that the other end is one of the team's processes.
bool is_member(const Descriptor& connection, std::span<const Identity> team) {
  ucred peer{};
  socklen_t length = sizeof(peer);
  return getsockopt(connection.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 &&
         peer.uid == geteuid() && std::ranges::find(team, peer.pid, &Identity::pid) != team.end();
}

class Address {
 public:
  explicit Address(const Token& token) {
    const std::string name = concat("evenmoe-", std::hex, token[0], "-", token[1]);
    name.copy(&address_.sun_path[1], name.size());  // The leading zero makes it abstract.
    length_ = offsetof(sockaddr_un, sun_path) + 1 + name.size();
  }

  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address_); }
  [[nodiscard]] socklen_t length() const { return length_; }

 private:
  sockaddr_un address_{.sun_family = AF_UNIX};
  socklen_t length_ = 0;
};

Descriptor open_socket() {
  return {socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "socket"};
}

/// A message of one byte, with room for one descriptor.
struct RightsMessage {
  RightsMessage() = default;
  RightsMessage(const RightsMessage&) = delete;
  RightsMessage& operator=(const RightsMessage&) = delete;

  char byte = 0;
  iovec data{.iov_base = &byte, .iov_len = 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{.msg_iov = &data,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = control.size()};
};

/// Gives a descriptor to each member of the team that calls, for as long as it exists.
class Server {
 public:
  Server(const Token& name, int descriptor, std::span<const Identity> team)
      : descriptor_(descriptor), team_(team) {
    const Address address(name);
    if (bind(listener_.get(), address.get(), address.length()) != 0) throw_errno("bind");
    if (listen(listener_.get(), comm::kMaxRanks) != 0) throw_errno("listen");
    thread_ = std::thread([this] { run(); });
  }
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server() { stop(); }

  /// Stops, and throws what made the server give up, if anything did.
  void finish() {
    stop();
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  void stop() {
    if (!thread_.joinable()) return;
    eventfd_write(stop_.get(), 1);
    thread_.join();
  }

  void run() {
    try {
      std::array<pollfd, 2> events{
          {{.fd = stop_.get(), .events = POLLIN}, {.fd = listener_.get(), .events = POLLIN}}};
      while (events[0].revents == 0) {
        if (poll(events.data(), events.size(), -1) < 0 && errno != EINTR) throw_errno("poll");
        if (events[1].revents != 0) answer();
      }
    } catch (const std::exception&) {
      failure_ = std::current_exception();
    }
    listener_ = {};  // Callers learn at once that nobody will answer.
  }

  void answer() const {
    const Descriptor caller(
        accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!caller) {
      if (errno == EAGAIN || errno == EINTR || errno == ECONNABORTED) return;
      throw_errno("accept");
    }
    if (!is_member(caller, team_)) return;
    RightsMessage message;
    cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
    rights->cmsg_len = CMSG_LEN(sizeof(int));
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), &descriptor_, sizeof(int));
    if (sendmsg(caller.get(), &message.header, MSG_NOSIGNAL) < 0 && errno != EPIPE) {
      throw_errno("sendmsg");
    }
  }

  int descriptor_;
  std::span<const Identity> team_;
  Descriptor listener_ = open_socket();
  Descriptor stop_{eventfd(0, EFD_CLOEXEC), "eventfd"};
  std::exception_ptr failure_;
  std::thread thread_;
};

Descriptor fetch(int rank, const Token& name, std::span<const Identity> team, Deadline deadline) {
  const auto lost = [&](std::string_view how) {
    return Error(ErrorCode::kPeerTimeout, concat("rank ", rank, " ", how));
  };
  const auto check_time = [&] {
    if (Deadline::clock::now() >= deadline) throw lost("did not arrive in time to send its memory");
  };

  const Descriptor connection = open_socket();
  const Address address(name);
  while (connect(connection.get(), address.get(), address.length()) != 0) {
    if (errno == ECONNREFUSED) {
      // It may have gone after it did its part of this step, which no wait would then notice.
      if (team[rank].network != 0 && team[rank].network == identify().network) {
        throw lost("has gone: it no longer offers its memory");
      }
      throw Error(ErrorCode::kUnavailable,
                  concat("rank ", rank, " takes no calls: it may be in another network namespace"));
    }
    if (errno != EAGAIN && errno != EINTR) throw_errno("connect");
    check_time();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));  // A full backlog cannot be polled.
  }
  if (!is_member(connection, team)) {
    throw Error(ErrorCode::kUnavailable,
                concat("the socket of rank ", rank, " belongs to no process of the team; ",
                       "all ranks must be in one pid namespace"));
  }

  RightsMessage message;
  ssize_t received = 0;
  while ((received = recvmsg(connection.get(), &message.header, MSG_CMSG_CLOEXEC)) < 0) {
    if (errno == ECONNRESET) break;
    if (errno != EAGAIN && errno != EINTR) throw_errno("recvmsg");
    check_time();
    constexpr int kMilliseconds = 20;
    pollfd event{.fd = connection.get(), .events = POLLIN};
    poll(&event, 1, kMilliseconds);
  }
  if (received <= 0) throw lost("has gone: it hung up without sending its memory");
  const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS ||
      rights->cmsg_len != CMSG_LEN(sizeof(int))) {
    throw Error(ErrorCode::kUnavailable, concat("the descriptor from rank ", rank,
                                                " was dropped: too many files may be open"));
  }
  int descriptor = -1;
  std::memcpy(&descriptor, CMSG_DATA(rights), sizeof(int));
  return Descriptor(descriptor);
}

}  // namespace

void share_descriptors(Bootstrap& bootstrap, const std::function<Descriptor()>& make,
                       const std::function<void(int rank, int descriptor)>& use) {
  const std::vector<Identity> team = bootstrap.gather(identify);
  const Identity& self = team[bootstrap.rank()];

  Descriptor own;
  std::optional<Server> server;
  const std::vector<Offer> offers = bootstrap.gather([&] {
    check_neighbours(team);
    own = make();
    const Offer offer{.socket = random_token(), .descriptor = own.get()};
    if (own && std::ranges::count(team, self) < bootstrap.size()) {
      server.emplace(offer.socket, own.get(), team);
    }
    return offer;
  });

  try {
    bootstrap.step([&] {
      // Each rank starts at its neighbour, so that they do not all queue at one socket.
      for (int distance = 1; distance < bootstrap.size(); ++distance) {
        const int rank = (bootstrap.rank() + distance) % bootstrap.size();
        const Offer& offer = offers[rank];
        if (offer.descriptor < 0) continue;
        if (team[rank] == self) {
          use(rank, offer.descriptor);
        } else {
          use(rank, fetch(rank, offer.socket, team, deadline_after(bootstrap.timeout())).get());
        }
      }
    });
  } catch (const Error& error) {
    // Peers saw only that this rank hung up. It can say why.
    try {
      if (server) server->finish();
    } catch (const std::exception& cause) {
      throw Error(ErrorCode::kUnavailable, concat(error.what(), ", because ", cause.what()));
    }
    throw;
  }
}

}  // namespace evenmoe::detail
