// How a job computes: its dtype, and which operations take their tuned path in place of their plain
// twin. It changes speed, memory and rounding, never the mathematics.
#pragma once

#include <array>
#include <bitset>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace hone::arch {

// A tuned operation. The self-test goes through them in this order, and each may use those before.
enum class Kernel {
  kFp32Sums,
  kNativeBf16,
  kOneDnnProducts,
  kDropout,
  kLinear,
  kAlignedHead,
  kRmsNorm,
  kLayerNorm,
  kRope,
  kSwiglu,
  kCrossEntropy,
  kGradientNorm,
  kAdamW,
  kAdamW8Bit,
  kNf4,
  kFp8,
  kCpuAttention,
  kEfficientAttention,
  kFlashAttention,
  kCudnnAttention,
  kTiledAttention,
  kSharedPrefixes,
  kWideLora,
  kDeltaRule,
  kRouting,
  kMxfp4,
  kGroupedProducts,
  kCutlassProducts,
  kDivergence,
  kThinProducts,
  kPagedAttention,
  kSampling,
};

// In the same order. Logs, metrics and checkpoints have these names, so they never change.
inline constexpr std::array kKernelNames = {"fp32_sums",
                                            "native_bf16",
                                            "onednn_products",
                                            "dropout",
                                            "linear",
                                            "aligned_head",
                                            "rms_norm",
                                            "layer_norm",
                                            "rope",
                                            "swiglu",
                                            "cross_entropy",
                                            "gradient_norm",
                                            "adamw",
                                            "adamw_8bit",
                                            "nf4",
                                            "fp8",
                                            "cpu_attention",
                                            "efficient_attention",
                                            "flash_attention",
                                            "cudnn_attention",
                                            "tiled_attention",
                                            "shared_prefixes",
                                            "wide_lora",
                                            "delta_rule",
                                            "routing",
                                            "mxfp4",
                                            "grouped_products",
                                            "cutlass_products",
                                            "divergence",
                                            "thin_products",
                                            "paged_attention",
                                            "sampling"};

inline const char* name_of(Kernel kernel) { return kKernelNames[static_cast<int>(kernel)]; }
std::optional<Kernel> find_kernel(std::string_view name);

class KernelSet {
 public:
  using Bits = std::bitset<kKernelNames.size()>;

  KernelSet(std::initializer_list<Kernel> kernels = {}) {
    for (const Kernel kernel : kernels) set(kernel);
  }
  explicit KernelSet(Bits bits) : bits_(bits) {}

  bool has(Kernel kernel) const { return bits_[static_cast<int>(kernel)]; }
  void set(Kernel kernel, bool present = true) { bits_[static_cast<int>(kernel)] = present; }
  bool empty() const { return bits_.none(); }
  Bits bits() const { return bits_; }
  std::vector<Kernel> members() const;
  std::vector<std::string> names() const;

  KernelSet operator|(KernelSet other) const { return KernelSet(bits_ | other.bits_); }
  KernelSet operator&(KernelSet other) const { return KernelSet(bits_ & other.bits_); }
  KernelSet operator-(KernelSet other) const { return KernelSet(bits_ & ~other.bits_); }
  bool operator==(const KernelSet&) const = default;

 private:
  Bits bits_;
};

// Under kFp8 the blocks' products are in FP8, and the rest is in bf16.
// A CPU gives an expert at most so many rows at a time, so that uneven routing takes no more
// memory.
inline constexpr std::int64_t kRowsInExpertsTurn = 256;

enum class Dtype { kFp32, kBf16, kFp16, kFp8 };
// As the key `dtype` has them.
inline constexpr std::array kDtypeNames = {"fp32", "bf16", "fp16", "fp8"};

// A small value: backward passes, which run on another thread, keep a copy. As it is made, it is
// the plain path on the host.
struct KernelPlan {
  // A CPU widens half precision for its products and attention, and likes small pieces of work.
  bool is_cpu = true;
  // Without it, long sums and the optimizer's scalars are fp32.
  bool has_fp64 = true;
  Dtype dtype = Dtype::kFp32;
  KernelSet kernels;
  // Under kWideLora, the columns that a kernel leaves free after each row that it writes.
  std::int64_t margin = 0;

  bool has(Kernel kernel) const { return kernels.has(kernel); }
  const char* dtype_name() const { return kDtypeNames[static_cast<int>(dtype)]; }
  std::int64_t element_size() const { return dtype == Dtype::kFp32 ? 4 : 2; }
  bool widens_products() const { return is_cpu && !has(Kernel::kNativeBf16); }
  // The values that a twin takes at a time where a whole matrix's temporaries would be too large.
  // On a GPU each piece costs launches.
  std::int64_t piece_values() const { return is_cpu ? 1 << 16 : 1 << 23; }

  // For the job's log.
  std::string describe() const;
};

}  // namespace hone::arch
