#include "client/report/chart.h"

#include <algorithm>
#include <cmath>
#include <span>

namespace hone::client {
namespace {

constexpr double kWidth = 560;
constexpr double kHeight = 300;
constexpr double kLeft = 64;
constexpr double kRight = kWidth - 24;
constexpr double kTop = 12;
constexpr double kBottom = kHeight - 40;
constexpr std::size_t kMostPoints = 500;
constexpr std::size_t kMostDots = 60;

// A range widened to round numbers, and where it lies on the page.
class Axis {
 public:
  Axis(double low, double high, double least_tick, double from, double to) : from_(from), to_(to) {
    const double span = std::max(high - low, std::abs(high) * 1e-2);
    const double rough = std::max(span > 0 ? span / 5 : 1, least_tick);
    const double power = std::pow(10, std::floor(std::log10(rough)));
    tick_ = power * (rough <= power ? 1 : (rough <= 2 * power ? 2 : (rough <= 5 * power ? 5 : 10)));
    first_ = std::floor(low / tick_);
    count_ = std::max(static_cast<int>(std::ceil(high / tick_ - 1e-9) - first_), 1);
  }

  double place(double value) const {
    return std::lerp(from_, to_, (value / tick_ - first_) / count_);
  }

  std::vector<double> ticks() const {
    std::vector<double> values;
    for (int index = 0; index <= count_; ++index) values.push_back((first_ + index) * tick_);
    return values;
  }

 private:
  double from_;
  double to_;
  double tick_;
  double first_;
  int count_;
};

std::string pixels(double place) { return fmt::format("{:.1f}", place); }

std::vector<Point> thinned(const std::vector<Point>& points) {
  const std::size_t run = (points.size() + kMostPoints - 1) / kMostPoints;
  std::vector<Point> means;
  for (std::size_t first = 0; first < points.size(); first += run) {
    const auto part = std::span(points).subspan(first, std::min(run, points.size() - first));
    Point& mean = means.emplace_back(Point{part.back().step, 0});
    for (const Point& point : part) mean.value += point.value / part.size();
  }
  return means;
}

Html label(double x, double y, const char* anchor, const std::string& text) {
  return Html::element("text", {{"x", pixels(x)}, {"y", pixels(y)}, {"text-anchor", anchor}}, text);
}

Html draw_axes(const Axis& steps, const Axis& values) {
  Html html = label((kLeft + kRight) / 2, kHeight - 4, "middle", "step");
  for (const double step : steps.ticks()) {
    html += label(steps.place(step), kBottom + 18, "middle", fmt::format("{:.0f}", step));
  }
  for (const double value : values.ticks()) {
    const double y = values.place(value);
    html += Html::element(
        "path", {{"class", "grid"}, {"d", fmt::format("M{} {:.1f}H{}", kLeft, y, kRight)}});
    html += label(kLeft - 8, y + 4, "end", fmt::format("{:g}", value));
  }
  return html;
}

Html draw_curve(const Curve& curve, const Axis& steps, const Axis& values) {
  std::string line;
  Html dots;
  for (const Point& point : curve.points) {
    const std::string x = pixels(steps.place(point.step));
    const std::string y = pixels(values.place(point.value));
    line += fmt::format("{},{} ", x, y);
    // Each shows its value under the pointer; on a long curve they are not seen until then.
    dots += Html::element(
        "circle", {{"cx", x}, {"cy", y}, {"r", "3"}},
        tag("title", fmt::format("{}\nstep {:.0f}: {:.6g}", curve.label, point.step, point.value)));
  }
  const char* density = curve.points.size() > kMostDots ? " dense" : "";
  return Html::element("g", {{"class", "curve " + curve.style + density}},
                       Html::element("polyline", {{"points", line}}) + dots);
}

}  // namespace

Html draw_chart(const std::string& title, std::vector<Curve> curves) {
  std::vector<Point> all;
  for (Curve& curve : curves) {
    std::erase_if(curve.points, [](const Point& point) { return !std::isfinite(point.value); });
    curve.points = thinned(curve.points);
    all.insert(all.end(), curve.points.begin(), curve.points.end());
  }
  if (all.empty()) return {};

  const auto [lowest, highest] = std::ranges::minmax(all, {}, &Point::value);
  const Axis steps(0, std::ranges::max(all, {}, &Point::step).step, 1, kLeft, kRight);
  const Axis values(lowest.value, highest.value, 0, kBottom, kTop);
  Html picture = draw_axes(steps, values);
  for (const Curve& curve : curves) {
    if (!curve.points.empty()) picture += draw_curve(curve, steps, values);
  }
  const Html::Attributes frame = {{"viewBox", fmt::format("0 0 {} {}", kWidth, kHeight)},
                                  {"role", "img"},
                                  {"aria-label", title}};
  return tag("figure", tag("figcaption", title) + Html::element("svg", frame, picture));
}

}  // namespace hone::client
