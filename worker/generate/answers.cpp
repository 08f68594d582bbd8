#include "worker/generate/answers.h"

#include <numeric>

namespace hone::train {
namespace {

// Fills in the answers that the other ranks have found.
void exchange_answers(const parallel::Group& group, std::span<const std::size_t> own_rows,
                      std::vector<Answer>& answers) {
  Json own = Json::array();
  for (const std::size_t row : own_rows)
    own.push_back({row, answers[row].tokens, answers[row].has_end_token, answers[row].is_cut});
  for (const std::string& text : group.exchange(own.dump())) {
    for (const Json& found : Json::parse(text)) answers[found[0]] = {found[1], found[2], found[3]};
  }
}

}  // namespace

std::vector<Answer> answer_all(const Engine& engine, const std::vector<Request>& requests,
                               const arch::GenerationLimits& limits) {
  // Prompts that begin alike then run together, and on one rank.
  std::vector<std::size_t> order(requests.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::ranges::lexicographical_compare,
                           [&](std::size_t row) { return requests[row].prompt; });
  const parallel::Ranks& ranks = engine.ranks();
  const std::span own(order.begin() + std::ssize(order) * ranks.rank() / ranks.size(),
                      order.begin() + std::ssize(order) * (ranks.rank() + 1) / ranks.size());

  std::vector<Answer> answers(requests.size());
  Generator generator(engine, limits);
  for (const std::size_t row : own) generator.add(requests[row]);
  while (!generator.is_idle()) {
    generator.step([&](Generator::Id id, const Answer& answer, bool has_ended) {
      if (has_ended) answers[own[id]] = answer;
    });
  }
  engine.sharding.serve_the_others();
  if (ranks.size() > 1) exchange_answers(ranks.host, own, answers);
  return answers;
}

}  // namespace hone::train
