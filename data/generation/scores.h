// Corpus BLEU and chrF, from 0 to 100, as sacreBLEU gives them by default with one reference each.
#pragma once

#include <string>
#include <vector>

namespace hone::data {

struct ScoredAnswer {
  std::string answer;
  std::string reference;
};

// With the 13a tokenisation, case, four orders and exponential smoothing.
double corpus_bleu(const std::vector<ScoredAnswer>& corpus);
// With six orders of characters, none of words, and a beta of 2.
double corpus_chrf(const std::vector<ScoredAnswer>& corpus);

}  // namespace hone::data
