#pragma once

namespace hone::arch {

enum class Activation { kSilu, kGelu, kGeluTanh, kQuickGelu, kRelu };

}  // namespace hone::arch
