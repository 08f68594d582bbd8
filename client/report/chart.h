#pragma once

#include <string>
#include <vector>

#include "client/report/html.h"

namespace hone::client {

struct Point {
  double step;
  double value;
};

struct Curve {
  std::string label;
  // The CSS classes that give its colour and its dashes.
  std::string style;
  // By step. Values that are not finite are left out.
  std::vector<Point> points;
};

// The curves on common axes, as a figure with inline SVG; nothing if none has a point. A long curve
// is drawn as the means of short runs of steps.
Html draw_chart(const std::string& title, std::vector<Curve> curves);

}  // namespace hone::client
