// How alike answers and their references are. Corpus BLEU and chrF are from 0 to 100, as sacreBLEU
// gives them by default with one reference each.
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

// These are of one answer, and from 0 to 1.

// As sacreBLEU's `sentence_bleu`, which leaves out the orders that the answer is too short for.
double sentence_bleu(const ScoredAnswer& row);
// The lower of the precision and the recall of one to four words, as NLTK has it.
double sentence_gleu(const ScoredAnswer& row);
// The F1 of runs of so many words, or for 0 of the longest common subsequence. Words are runs of
// letters and digits, in lower case.
double rouge(const ScoredAnswer& row, int order);
// The share of both texts' characters that their longest common subsequence has, as RapidFuzz's
// `ratio`.
double fuzzy_match(const ScoredAnswer& row);

}  // namespace hone::data
