// The stand-in device: a machine with one card of each kind, which LibTorch takes for CUDA's. A
// program links it in place of libtorch_cuda and the kernels' machine code. docs/gpus.md says what
// it checks, and what it cannot show.
#pragma once

#include <array>
#include <mutex>
#include <string>
#include <string_view>

namespace hone::standin {

struct CardProfile {
  const char* name;
  // 0 for a card of another maker, which has none of NVIDIA's libraries and no fp64.
  int capability;
  std::int64_t gibibytes;
};

// By their CUDA index.
inline constexpr std::array kCards = {CardProfile{"h100", 90, 80},   CardProfile{"t4", 75, 15},
                                      CardProfile{"a100", 80, 40},   CardProfile{"l4", 89, 22},
                                      CardProfile{"b200", 100, 178}, CardProfile{"v100", 70, 16},
                                      CardProfile{"other", 0, 16}};

// Work is done at once, by the thread that queues it, under this lock.
std::unique_lock<std::recursive_mutex> lock_machine();

// STANDIN_FAULTS plants faults, as in `SwigluBackward=wrong,flash_attention_forward=crash`. Each is
// a part of the name of a kernel or an operator, and one of these words. The first two are left to
// the caller, and the rest happen here: `error` throws, `crash` aborts and `hang` never returns.
enum class Fault { kNone, kWrong, kSlow };
Fault meet_fault(std::string_view operation);

}  // namespace hone::standin
