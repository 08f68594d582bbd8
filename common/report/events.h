#pragma once

#include <string>

#include "hone/v1/job.pb.h"

namespace hone::report {

// As a line of a log, or a few.
std::string describe(const v1::Event& event);

}  // namespace hone::report
