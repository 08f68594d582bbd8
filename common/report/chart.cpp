#include "common/report/chart.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "common/base/files.h"

namespace hone::report {
namespace {

constexpr double kWidth = 560;
constexpr double kHeight = 300;
constexpr double kLeft = 64;
constexpr double kRight = kWidth - 24;
constexpr double kTop = 12;
constexpr double kBottom = kHeight - 40;
constexpr std::size_t kMostDots = 60;

constexpr unsigned char kChartStyles[] = {
// NOLINT(modernize-avoid-c-arrays)
#include "chart.css.inc"
};

struct Curve {
  std::string label;
  std::string style;
  std::vector<Point> points;
};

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

Html label(double x, double y, const char* anchor, const std::string& text) {
  return Html::element("text", {{"x", pixels(x)}, {"y", pixels(y)}, {"text-anchor", anchor}}, text);
}

Html draw_axes(const Axis& steps, const Axis& values) {
  Html html = label((kLeft + kRight) / 2, kHeight - 4, "middle", "step");
  for (const double step : steps.ticks()) {
    html += label(steps.place(step), kBottom + 18, "middle",
                  step < 1e5 ? fmt::format("{:.0f}", step) : fmt::format("{:g}k", step / 1e3));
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

Html draw_chart(const std::string& title, const std::vector<Curve>& curves) {
  std::vector<Point> all;
  for (const Curve& curve : curves) all.insert(all.end(), curve.points.begin(), curve.points.end());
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

}  // namespace

std::string style_of_line(std::size_t index) {
  constexpr std::size_t kColours = 6;
  return fmt::format("colour{}{}", index % kColours, index / kColours % 2 == 1 ? " dashed" : "");
}

Html draw_charts(const std::vector<Line>& lines) {
  std::set<Subject> subjects;
  for (const Line& line : lines) subjects.merge(line.curves->subjects());
  Html figures;
  for (const Subject& subject : subjects) {
    std::vector<Curve> curves;
    curves.reserve(lines.size());
    for (const Line& line : lines)
      curves.push_back({line.label, style_of_line(curves.size()), line.curves->points(subject)});
    figures += draw_chart(subject.title, curves);
  }
  return Html::element("div", {{"class", "charts"}}, figures);
}

std::string_view chart_styles() { return bytes_of(std::span(kChartStyles, sizeof kChartStyles)); }

}  // namespace hone::report
