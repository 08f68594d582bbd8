#include "common/report/curves.h"

#include <gtest/gtest.h>

namespace hone::report {
namespace {

void log_steps(Curves& curves, std::int64_t first, std::int64_t last) {
  for (std::int64_t step = first; step <= last; ++step) {
    v1::Event event;
    event.mutable_metrics()->set_step(step);
    event.mutable_metrics()->set_loss(static_cast<double>(step));
    curves.add(event);
  }
}

TEST(Curves, HoldALongLogAsMeansAndForgetWhatIsDoneAgain) {
  Curves curves({});
  log_steps(curves, 1, 100'000);
  const Subject loss = *curves.subjects().begin();
  const std::vector<Point> points = curves.points(loss);
  EXPECT_GT(points.size(), Curves::kMostPoints / 2);
  EXPECT_LE(points.size(), Curves::kMostPoints);
  for (double before = 0; const Point& point : points)
    EXPECT_EQ(point.value, (std::exchange(before, point.step) + 1 + point.step) / 2);
  EXPECT_EQ(points.back().step, 100'000);

  v1::Event resumed;
  resumed.mutable_resumed()->set_step(50'000);
  curves.add(resumed);
  log_steps(curves, 50'001, 60'000);
  EXPECT_TRUE(std::ranges::is_sorted(curves.points(loss), {}, &Point::step));
  EXPECT_EQ(curves.points(loss).back().step, 60'000);
}

}  // namespace
}  // namespace hone::report
