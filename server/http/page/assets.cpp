#include "common/report/chart.h"
#include "server/http/page/routes.h"

namespace hone::server::http {
namespace {

// NOLINTBEGIN(modernize-avoid-c-arrays)
constexpr unsigned char kIndex[] = {
#include "index.html.inc"
};
constexpr unsigned char kIcon[] = {
#include "icon.svg.inc"
};
constexpr unsigned char kScript[] = {
#include "main.js.inc"
};
constexpr unsigned char kStyles[] = {
#include "main.css.inc"
};
// NOLINTEND(modernize-avoid-c-arrays)

Route asset(const char* path, const char* type, std::string_view content) {
  return {"GET", path, "", [=](Request&) { return Response(type, std::string(content)); }};
}

std::string_view embedded(std::span<const unsigned char> bytes) { return bytes_of(bytes); }

}  // namespace

std::vector<Route> asset_routes() {
  return {asset("/", "text/html; charset=utf-8", embedded(kIndex)),
          asset("/icon.svg", "image/svg+xml", embedded(kIcon)),
          asset("/main.js", "text/javascript; charset=utf-8", embedded(kScript)),
          asset("/main.css", "text/css; charset=utf-8", embedded(kStyles)),
          asset("/chart.css", "text/css; charset=utf-8", report::chart_styles())};
}

}  // namespace hone::server::http
