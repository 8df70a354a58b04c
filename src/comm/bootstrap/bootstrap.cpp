#include "comm/bootstrap/bootstrap.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <exception>
#include <map>
#include <mutex>

namespace evenmoe::detail {
namespace {

struct Outcome {
  bool failed = false;
  ErrorCode code{};
  std::array<char, 318> message{};
};

Outcome attempt(const std::function<void()>& work) {
  Outcome outcome;
  try {
    work();
  } catch (const std::exception& thrown) {
    const auto* error = dynamic_cast<const Error*>(&thrown);
    outcome.failed = true;
    outcome.code = error != nullptr ? error->code() : ErrorCode::kUnavailable;
    std::string_view(thrown.what()).copy(outcome.message.data(), outcome.message.size() - 1);
  }
  return outcome;
}

/// A rank that only lost its peer shows a symptom, so any other failure is reported first.
void throw_if_any_failed(std::string_view operation, std::span<const Outcome> outcomes) {
  auto cause = std::ranges::find_if(outcomes, [](const Outcome& outcome) {
    return outcome.failed && outcome.code != ErrorCode::kPeerTimeout;
  });
  if (cause == outcomes.end()) cause = std::ranges::find_if(outcomes, &Outcome::failed);
  if (cause == outcomes.end()) return;
  std::vector<int> ranks;
  for (int rank = 0; const Outcome& outcome : outcomes) {
    if (outcome.failed && outcome.message == cause->message) ranks.push_back(rank);
    ++rank;
  }
  throw Error(cause->code,
              concat(operation, ": ", cause->message.data(), " (on ", ranks_text(ranks), ")"));
}

/// Lets other threads find an object by a number. Unlike an address, that is safe to follow even
/// after its owner has timed out and left.
class Published {
 public:
  Published() {
    const std::scoped_lock lock(mutex);
    number_ = ++issued;
  }
  Published(const Published&) = delete;
  Published& operator=(const Published&) = delete;
  ~Published() {
    const std::scoped_lock lock(mutex);
    objects.erase(number_);
  }

  std::uint64_t publish(std::shared_ptr<void> object) {
    object_ = std::move(object);
    const std::scoped_lock lock(mutex);
    objects[number_] = object_;
    return number_;
  }

  static std::shared_ptr<void> find(std::uint64_t number) {
    const std::scoped_lock lock(mutex);
    const auto found = objects.find(number);
    return found == objects.end() ? nullptr : found->second.lock();
  }

 private:
  static inline std::mutex mutex;
  static inline std::uint64_t issued = 0;
  static inline std::map<std::uint64_t, std::weak_ptr<void>> objects;

  std::uint64_t number_ = 0;
  std::shared_ptr<void> object_;
};

}  // namespace

std::string ranks_text(std::span<const int> ranks) {
  constexpr std::size_t kMaxListed = 16;
  const std::size_t listed = std::min(ranks.size(), kMaxListed);
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t i = 0; i < listed; ++i) {
    if (i > 0) text += i + 1 == ranks.size() ? " and " : ", ";
    text += std::to_string(ranks[i]);
  }
  return listed == ranks.size() ? text : concat(text, " and ", ranks.size() - listed, " more");
}

std::vector<std::shared_ptr<void>> Bootstrap::share(
    const std::function<std::shared_ptr<void>()>& work) {
  Published own;
  const std::vector<std::uint64_t> numbers = gather([&] { return own.publish(work()); });
  std::vector<std::shared_ptr<void>> objects(numbers.size());
  step([&] { std::ranges::transform(numbers, objects.begin(), Published::find); });
  return objects;
}

void Bootstrap::all_gather(const std::function<void()>& work, std::span<const std::byte> own,
                           std::span<std::byte> all) {
  const Outcome outcome = attempt(work);
  std::vector<std::byte> sent(sizeof(Outcome) + own.size());
  std::memcpy(sent.data(), &outcome, sizeof(Outcome));
  std::ranges::copy(own, sent.begin() + sizeof(Outcome));

  std::vector<std::byte> received(sent.size() * size());
  in_operation(operation_, [&] { team_.all_gather(sent, received, timeout_); });

  std::vector<Outcome> outcomes(size());
  for (std::size_t rank = 0; rank < outcomes.size(); ++rank) {
    const std::byte* record = received.data() + (rank * sent.size());
    std::memcpy(&outcomes[rank], record, sizeof(Outcome));
    std::copy_n(record + sizeof(Outcome), own.size(), all.data() + (rank * own.size()));
  }
  throw_if_any_failed(operation_, outcomes);
}

}  // namespace evenmoe::detail
