#include "common/base/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>

#include "common/base/error.h"

namespace hone {
namespace {

// Hundreds of times what a pattern for a module's path takes.
constexpr std::uint32_t kMostMatchingSteps = 100'000;

std::string describe_pcre(int error) {
  std::array<PCRE2_UCHAR, 200> text{};
  pcre2_get_error_message(error, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

}  // namespace

Pattern::Pattern(const std::string& text, std::string_view key)
    : description_(fmt::format("{}: '{:.200}'", key, text)) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(),
                            PCRE2_ANCHORED | PCRE2_ENDANCHORED, &error, &offset, nullptr),
              pcre2_code_free);
  if (!code_) refuse("{}: {}", description_, describe_pcre(error));
}

bool Pattern::matches(std::string_view subject) const {
  const std::shared_ptr<pcre2_match_context> limits(pcre2_match_context_create(nullptr),
                                                    pcre2_match_context_free);
  pcre2_set_match_limit(limits.get(), kMostMatchingSteps);
  const std::shared_ptr<pcre2_match_data> found(pcre2_match_data_create(1, nullptr),
                                                pcre2_match_data_free);
  const int result = pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(subject.data()),
                                 subject.size(), 0, 0, found.get(), limits.get());
  if (result < 0 && result != PCRE2_ERROR_NOMATCH)
    refuse("{} takes too many steps to match; write it without nested repeats", description_);
  return result >= 0;
}

}  // namespace hone
