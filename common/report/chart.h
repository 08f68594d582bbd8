#pragma once

#include <string>
#include <vector>

#include "common/report/curves.h"
#include "common/report/html.h"

namespace hone::report {

// One of the runs that are shown together.
struct Line {
  std::string label;
  const Curves* curves;
};

// The CSS classes that give the nth its colour and its dashes.
std::string style_of_line(std::size_t index);

// A figure with inline SVG for each subject that any of them has.
Html draw_charts(const std::vector<Line>& lines);

// The style sheet that those need.
std::string_view chart_styles();

}  // namespace hone::report
