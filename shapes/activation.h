#pragma once

namespace hone::shapes {

enum class Activation { kSilu, kGelu, kGeluTanh, kQuickGelu, kRelu };

}  // namespace hone::shapes
