#include "worker/train/report/profile_table.h"

#include <gtest/gtest.h>

namespace hone::train {
namespace {

TEST(ProfileTable, CountsEachMomentOnceAndShowsTheGaps) {
  const ProfileTable table = tabulate({{"aten::mm", 1, 0.1, 0.4},
                                       {"aten::linear", 1, 0.1, 0.5},
                                       {"aten::mm", 1, 0.6, 0.2},
                                       {"void hone::kernels::cast<float>", 2, 0.15, 0.05}},
                                      1, 2);
  EXPECT_EQ(table.by_kind,
            "    300.00 ms  60.0%  matrix products\n"
            "    125.00 ms  25.0%  waiting for the host\n"
            "     50.00 ms  10.0%  other operators\n"
            "     25.00 ms   5.0%  Hone's kernels\n");
  EXPECT_TRUE(table.by_name.starts_with(
      "    300.00 ms  60.0%  aten::mm\n     50.00 ms  10.0%  aten::linear\n"));
}

}  // namespace
}  // namespace hone::train
