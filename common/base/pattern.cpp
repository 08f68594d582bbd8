#include "common/base/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>

#include "common/base/error.h"

namespace hone {
namespace {

// Hundreds of times what a pattern for a module's path takes.
constexpr std::uint32_t kMostMatchingSteps = 100'000;
// Some seconds, for a search through an answer of thousands of tokens.
constexpr std::uint32_t kMostSearchingSteps = 500'000'000;

std::string describe_pcre(int error) {
  std::array<PCRE2_UCHAR, 200> text{};
  pcre2_get_error_message(error, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

}  // namespace

Pattern::Pattern(const std::string& text, std::string_view key, Reach reach)
    : description_(fmt::format("{}: '{:.200}'", key, text)), reach_(reach) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(),
                            reach == Reach::kWhole ? PCRE2_ANCHORED | PCRE2_ENDANCHORED
                                                   : PCRE2_UCP | PCRE2_MATCH_INVALID_UTF,
                            &error, &offset, nullptr),
              pcre2_code_free);
  if (!code_) refuse("{}: {}", description_, describe_pcre(error));
}

std::optional<std::string_view> Pattern::find(std::string_view subject) const {
  const std::shared_ptr<pcre2_match_context> limits(pcre2_match_context_create(nullptr),
                                                    pcre2_match_context_free);
  pcre2_set_match_limit(limits.get(),
                        reach_ == Reach::kWhole ? kMostMatchingSteps : kMostSearchingSteps);
  const std::shared_ptr<pcre2_match_data> found(pcre2_match_data_create(2, nullptr),
                                                pcre2_match_data_free);
  const int result = pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(subject.data()),
                                 subject.size(), 0, 0, found.get(), limits.get());
  if (result < 0 && result != PCRE2_ERROR_NOMATCH)
    refuse("{} takes too many steps to match; write it without nested repeats", description_);
  if (result < 0) return std::nullopt;
  // 0 stands for more groups than there is room for.
  const PCRE2_SIZE* const bounds = pcre2_get_ovector_pointer(found.get()) + (result == 1 ? 0 : 2);
  return bounds[0] < bounds[1] ? subject.substr(bounds[0], bounds[1] - bounds[0])
                               : std::string_view();
}

}  // namespace hone
