// A block's 16 possible values fill two registers, and one shuffle looks a pack of codes up in
// them.
#include "worker/kernels/lanes.h"

namespace hone::kernels::host {
namespace {

// `shifts` are the places of a pack's codes in its four bytes.
template <class T, int kValues>
void expand_block(const std::uint8_t* codes, Bits shifts, Lanes low, Lanes high, T* out) {
  for (int at = 0; at < kValues; at += kPack) {
    std::uint32_t word;
    std::memcpy(&word, codes + at / 2, sizeof(word));
    const Bits pack = (Bits{} + word) >> shifts & 15;
#ifdef __clang__
    Lanes values;
    for (int i = 0; i < kPack; ++i) values[i] = (pack[i] < kPack ? low : high)[pack[i] % kPack];
#else
    const Lanes values = __builtin_shuffle(low, high, pack);
#endif
    store<T>(out, at, values);
  }
}

float scale_of(const Nf4Expand& args, Index block) {
  if (!args.scale_codes) return args.scales[block];
  // Rounded twice, as bitsandbytes does. The compiler would fuse the two.
  const volatile float centred =
      args.scale_table[args.scale_codes[block]] * args.scales[block / kCodeGroup];
  return centred + *args.offset;
}

}  // namespace

void run(const Nf4Expand& args, Items items) {
  const Lanes low = load<float>(args.table, 0);
  const Lanes high = load<float>(args.table, kPack);
  for_each_item(args.element, items, [=]<class T>(T, Index item) {
    const Index block = args.first_block + item;
    const float scale = scale_of(args, block);
    expand_block<T, kNf4Block>(args.codes + block * kNf4Block / 2,
                               Bits{4, 0, 12, 8, 20, 16, 28, 24}, low * scale, high * scale,
                               static_cast<T*>(args.out) + item * kNf4Block);
  });
}

void run(const Mxfp4Expand& args, Items items) {
  for_each_item(args.element, items, [=]<class T>(T, Index block) {
    const std::uint32_t exponent = args.exponents[block];
    const float scale = exponent == 0 ? 0x1p-127F : __builtin_bit_cast(float, exponent << 23);
    const Lanes sizes = Lanes{0, 0.5, 1, 1.5, 2, 3, 4, 6} * scale;
    expand_block<T, kMxfp4Block>(args.codes + block * kMxfp4Block / 2,
                                 Bits{0, 4, 8, 12, 16, 20, 24, 28}, sizes, -sizes,
                                 static_cast<T*>(args.out) + block * kMxfp4Block);
  });
}

}  // namespace hone::kernels::host
