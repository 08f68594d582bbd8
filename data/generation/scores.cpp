#include "data/generation/scores.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <regex>
#include <span>

#include "common/base/text.h"

namespace hone::data {
namespace {

using Units = std::vector<std::string>;

// Of the n-grams of one order.
struct Counts {
  double answered = 0;
  double expected = 0;
  double matched = 0;
};

// Python also splits at the four ASCII separators.
bool is_space(std::string_view character) {
  return stripped(character).empty() || (character[0] >= '\x1c' && character[0] <= '\x1f');
}

Units characters_of(std::string_view text) {
  Units characters;
  for (const char byte : text)
    ((byte & 0xc0) == 0x80 && !characters.empty() ? characters.back()
                                                  : characters.emplace_back()) += byte;
  return characters;
}

// The words of a text, or the characters that are no spaces.
Units split(std::string_view text, bool into_words) {
  Units units;
  for (bool in_word = false; const std::string& character : characters_of(text)) {
    const bool joins = std::exchange(in_word, !is_space(character)) && into_words;
    if (in_word) (joins ? units.back() : units.emplace_back()) += character;
  }
  return units;
}

Units words_by_13a(const std::string& line) {
  std::string text(stripped(line));
  for (const auto& [from, to] :
       std::initializer_list<std::pair<const char*, const char*>>{{"<skipped>", ""},
                                                                  {"-\n", ""},
                                                                  {"\n", " "},
                                                                  {"&quot;", "\""},
                                                                  {"&amp;", "&"},
                                                                  {"&lt;", "<"},
                                                                  {"&gt;", ">"}}) {
    absl::StrReplaceAll({{from, to}}, &text);
  }
  // Marks stand alone, but for an apostrophe, and a hyphen, comma or full stop by its digits.
  std::string spaced = " ";
  for (const char letter : text) {
    const bool parts = absl::ascii_ispunct(letter) &&
                       std::string_view("'-,.").find(letter) == std::string_view::npos;
    spaced += parts ? std::string{' ', letter, ' '} : std::string{letter};
  }
  static const std::regex kAfterNoDigit("([^0-9])([.,])");
  static const std::regex kBeforeNoDigit("([.,])([^0-9])");
  static const std::regex kHyphenAfterDigit("([0-9])-");
  spaced = std::regex_replace(spaced + " ", kAfterNoDigit, "$1 $2 ");
  spaced = std::regex_replace(spaced, kBeforeNoDigit, " $1 $2");
  return split(std::regex_replace(spaced, kHyphenAfterDigit, "$1 - "), true);
}

Counts compare(const Units& answer, const Units& reference, std::ptrdiff_t order) {
  Counts counts;
  std::map<Units, int> unmatched;
  for (auto first = reference.begin(); reference.end() - first >= order; ++first, ++counts.expected)
    ++unmatched[Units(first, first + order)];
  for (auto first = answer.begin(); answer.end() - first >= order; ++first, ++counts.answered) {
    if (unmatched[Units(first, first + order)]-- > 0) ++counts.matched;
  }
  return counts;
}

void operator+=(Counts& sum, const Counts& more) {
  sum = {sum.answered + more.answered, sum.expected + more.expected, sum.matched + more.matched};
}

double bleu(const std::vector<ScoredAnswer>& corpus, bool leaves_out_empty_orders) {
  std::array<Counts, 4> all;
  for (const ScoredAnswer& row : corpus) {
    const Units answer = words_by_13a(row.answer);
    const Units reference = words_by_13a(row.reference);
    for (int order = 0; Counts & counts : all) counts += compare(answer, reference, ++order);
  }
  const std::span orders(all.begin(), leaves_out_empty_orders
                                          ? std::ranges::find(all, 0, &Counts::answered)
                                          : all.end());
  if (all.front().matched == 0 || orders.back().answered == 0) return 0;
  double logarithms = 0;
  for (double stand_in = 1; const Counts& counts : orders)
    logarithms += std::log((counts.matched > 0 ? counts.matched : stand_in /= 2) / counts.answered);
  const double brevity = std::min(1 - orders.front().expected / orders.front().answered, 0.0);
  return std::exp(brevity + logarithms / orders.size());
}

Counts common_subsequence(const Units& answer, const Units& reference) {
  std::vector<int> lengths(reference.size() + 1);
  for (const std::string& unit : answer) {
    for (int at = 0, diagonal = 0; at < std::ssize(reference); ++at)
      diagonal = std::exchange(lengths[at + 1], unit == reference[at]
                                                    ? diagonal + 1
                                                    : std::max(lengths[at], lengths[at + 1]));
  }
  return {static_cast<double>(answer.size()), static_cast<double>(reference.size()),
          static_cast<double>(lengths.back())};
}

double f1_of(const Counts& counts) {
  return 2 * counts.matched / std::max(counts.answered + counts.expected, 1.0);
}

Units plain_words(std::string text) {
  std::ranges::replace_if(text, absl::ascii_ispunct, ' ');
  return split(absl::AsciiStrToLower(text), true);
}

}  // namespace

double corpus_bleu(const std::vector<ScoredAnswer>& corpus) { return 100 * bleu(corpus, false); }

double sentence_bleu(const ScoredAnswer& row) { return bleu({row}, true); }

double sentence_gleu(const ScoredAnswer& row) {
  Counts all;
  for (int order = 1; order <= 4; ++order)
    all += compare(split(row.answer, true), split(row.reference, true), order);
  return all.matched / std::max({all.answered, all.expected, 1.0});
}

double rouge(const ScoredAnswer& row, int order) {
  const Units answer = plain_words(row.answer);
  const Units reference = plain_words(row.reference);
  return f1_of(order == 0 ? common_subsequence(answer, reference)
                          : compare(answer, reference, order));
}

double fuzzy_match(const ScoredAnswer& row) {
  return row.answer == row.reference
             ? 1
             : f1_of(common_subsequence(characters_of(row.answer), characters_of(row.reference)));
}

double corpus_chrf(const std::vector<ScoredAnswer>& corpus) {
  std::array<Counts, 6> orders;
  for (const ScoredAnswer& row : corpus) {
    const Units answer = split(row.answer, false);
    const Units reference = split(row.reference, false);
    for (int order = 0; Counts & counts : orders) {
      if (++order <= std::ssize(reference)) counts += compare(answer, reference, order);
    }
  }
  double precision = 0;
  double recall = 0;
  double used = 0;
  for (const Counts& counts : orders) {
    if (counts.answered == 0) continue;
    precision += counts.matched / counts.answered;
    recall += counts.matched / counts.expected;
    ++used;
  }
  constexpr double kBetaSquared = 4;
  return precision == 0 ? 0
                        : 100 * (1 + kBetaSquared) * precision * recall /
                              (kBetaSquared * precision + recall) / used;
}

}  // namespace hone::data
