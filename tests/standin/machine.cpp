#include "tests/standin/machine.h"

#include <absl/strings/str_split.h>
#include <unistd.h>

#include <map>

#include "common/base/text.h"
#include "worker/kernels/kernels.h"

namespace hone::standin {
namespace {

std::string planted_faults() { return environment("STANDIN_FAULTS").value_or(""); }

}  // namespace

std::unique_lock<std::recursive_mutex> lock_machine() {
  static std::recursive_mutex mutex;
  return std::unique_lock(mutex);
}

Fault meet_fault(std::string_view operation) {
  static const std::map<std::string, std::string> kFaults =
      absl::StrSplit(planted_faults(), absl::ByAnyChar(",="), absl::SkipEmpty());
  for (const auto& [part, kind] : kFaults) {
    if (operation.find(part) == std::string_view::npos) continue;
    if (kind == "wrong") return Fault::kWrong;
    if (kind == "slow") return Fault::kSlow;
    if (kind == "crash") std::abort();
    while (kind == "hang") ::pause();
    throw std::runtime_error(kind == "error"
                                 ? "CUDA error: an illegal memory access was encountered"
                                 : "STANDIN_FAULTS has the unknown kind " + kind);
  }
  return Fault::kNone;
}

}  // namespace hone::standin

namespace hone::kernels {

std::optional<Card> find_card(int index) {
  if (index < 0 || index >= std::ssize(standin::kCards)) return std::nullopt;
  const standin::CardProfile& card = standin::kCards[index];
  // A card is as small as can be, since the self-test times as much work as would fill it.
  return Card{.name = std::string("standin:") + card.name,
              .memory_bytes = card.gibibytes << 30,
              .capability = card.capability,
              .multiprocessors = 1,
              .uuid = {static_cast<unsigned char>(index)}};
}

// The faults are part of it, so that no verdict on a sound device is taken for theirs.
std::string describe_driver() {
  const std::string faults = standin::planted_faults();
  return faults.empty() ? "stand-in" : "stand-in with " + faults;
}

}  // namespace hone::kernels
