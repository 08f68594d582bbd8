#include "worker/generate/generator.h"

#include "common/tasks/task.h"
#include "worker/engine/device_memory.h"
#include "worker/generate/token_choice.h"

namespace hone::train {
namespace {

// Attention copies the keys of a run of tokens, which takes about an eighth of what a token does.
constexpr std::int64_t kKeysForAToken = 8;

std::int64_t cost_of_reading(const Search& search, std::int64_t end) {
  const std::int64_t tokens = end - search.read();
  const std::int64_t source = search.read() == 0 ? std::ssize(search.source()) : 0;
  return source +
         std::ssize(search.beams()) * (tokens + (tokens > 1 ? search.read() / kKeysForAToken : 0));
}

std::int64_t pages_to_finish_reading(Search& search) {
  std::int64_t pages = search.source_pages().pages_to_reach(std::ssize(search.source()));
  for (const Beam& beam : search.beams()) pages += beam.pages.pages_to_reach(search.length());
  return pages;
}

}  // namespace

Generator::Generator(const Engine& engine, const arch::GenerationLimits& limits)
    : engine_(engine),
      limits_(limits),
      sharing_(limits.shares_prefixes ? arch::Sharing::of(engine.model.architecture())
                                      : arch::Sharing()),
      is_recurrent_(engine.model.architecture().count_of<arch::DeltaNet>() > 0),
      reader_(engine) {}

const data::ImageSpan* Generator::Entry::image_around(std::int64_t cut) const {
  const auto found = std::ranges::find_if(
      images, [&](const auto& image) { return image.begin < cut && cut < image.end; });
  return found == images.end() ? nullptr : &*found;
}

Generator::Id Generator::add(const Request& request) {
  waiting_.push_back({.id = next_id_,
                      .request = request,
                      .images = engine_.images.all().spans_in(request.prompt)});
  return next_id_++;
}

void Generator::cancel(Id id) {
  for (std::list<Entry>* entries : {&waiting_, &running_})
    entries->remove_if([&](const Entry& entry) { return entry.id == id; });
  is_crowded_ = false;
}

std::int64_t Generator::pages_wanted() {
  std::int64_t pages = reader_.pages_in_use();
  for (Entry& entry : running_) pages += pages_to_finish_reading(*entry.search);
  return pages;
}

// It keeps its tokens, and reads them again when its turn comes.
void Generator::set_last_aside() {
  running_.back().search->forget();
  waiting_.splice(waiting_.begin(), running_, std::prev(running_.end()));
}

std::pair<Generator::Match, Generator::Match> Generator::find_matches(const Entry& waiting) {
  const Search& search = *waiting.search;
  Match now;
  Match later;
  if (!sharing_.is_on) return {now, later};
  // It must read a token itself, to have logits.
  const Ids own = search.start().first(std::min(std::ssize(search.start()), search.length() - 1));
  for (Entry& entry : running_) {
    const Search& other = *entry.search;
    if (entry.request.adapter != search.request().adapter ||
        (other.length() > sharing_.longest_short) != (search.length() > sharing_.longest_short))
      continue;
    std::int64_t common = std::ranges::mismatch(own, other.start()).in1 - own.begin();
    if (const data::ImageSpan* image = waiting.image_around(common)) common = image->begin;
    // A recurrent layer has only the state after the last token that was read.
    if (is_recurrent_ && other.read() > common) continue;
    if (std::min(common, other.read()) > now.tokens) now = {&entry, std::min(common, other.read())};
    if (common > later.tokens) later = {&entry, common};
  }
  return {now, later};
}

void Generator::admit() {
  std::int64_t sequences = 0;
  std::int64_t cost = 0;
  for (Entry& entry : running_) {
    entry.pause_at = INT64_MAX;
    sequences += entry.request.decoding->num_beams;
    cost += cost_of_reading(*entry.search, entry.search->length());
  }
  std::int64_t pages = pages_wanted();
  for (auto next = waiting_.begin(); next != waiting_.end();) {
    const auto entry = next++;
    sequences += entry->request.decoding->num_beams;
    if (!running_.empty() && (is_crowded_ || sequences > limits_.sequences)) return;
    if (!entry->search) entry->search = reader_.make_search(entry->request);
    Search& search = *entry->search;
    const auto [now, later] = find_matches(*entry);
    if (later.tokens >= now.tokens + ops::kPageTokens) {
      if (is_recurrent_) later.entry->pause_at = std::min(later.entry->pause_at, later.tokens);
      continue;
    }
    for (Beam& beam : now.entry ? search.beams() : std::span<Beam>()) {
      const Beam& shared = now.entry->search->beams().front();
      beam.pages = shared.pages;
      beam.pages.shorten(now.tokens);
      beam.last_number = shared.last_number;
    }
    // One more, as the other may now have to copy its last page.
    pages += pages_to_finish_reading(search) + (now.entry ? 1 : 0);
    const bool cannot_wait = is_recurrent_ && now.entry;
    if (!running_.empty() &&
        (pages > most_pages() || (cost >= limits_.tokens_per_pass && !cannot_wait)))
      return search.forget();
    cost += cost_of_reading(search, search.length());
    counts_.tokens_shared += now.tokens;
    entry->pause_at = INT64_MAX;
    running_.splice(running_.end(), waiting_, entry);
  }
}

// Every search reads at least a token, which keeps its recurrent state.
std::vector<Reader::Reading> Generator::plan_pass() {
  while (running_.size() > 1 && pages_wanted() > most_pages()) {
    set_last_aside();
    is_crowded_ = true;
  }
  admit();
  std::vector<Reader::Reading> readings;
  std::int64_t room = limits_.tokens_per_pass - std::ssize(running_);
  for (Entry& entry : running_) {
    Search& search = *entry.search;
    const std::int64_t spare = std::max<std::int64_t>(room, 0) / std::ssize(search.beams());
    std::int64_t end = std::min({search.length(), entry.pause_at, search.read() + 1 + spare});
    if (const data::ImageSpan* image = entry.image_around(end)) end = image->end;
    room -= cost_of_reading(search, end) - 1;
    counts_.tokens_read += (end - search.read()) * std::ssize(search.beams());
    readings.push_back({&search, end});
  }
  std::ranges::stable_partition(
      readings, [](const Reader::Reading& own) { return own.end == own.search->read() + 1; });
  return readings;
}

void Generator::step(const Listener& listen) {
  const at::NoGradGuard no_gradients;
  const std::vector<Reader::Reading> readings = plan_pass();
  std::vector<Search*> ready;
  for (const auto& [search, end] : readings) {
    if (end == search->length()) ready.push_back(search);
  }
  std::vector<std::vector<Candidate>> choices;
  try {
    const Tensor logits = reader_.read(readings, most_pages());
    counts_.most_pages = std::max(counts_.most_pages, pages_in_use());
    if (logits.defined()) choices = choose_tokens(engine_.model.plan(), logits, ready);
  } catch (const c10::OutOfMemoryError&) {
    if (running_.size() == 1 && limits_.cached_tokens == 0 &&
        limits_.tokens_per_pass <= ops::kPageTokens)
      throw;
    return shrink();
  }
  advance(ready, std::move(choices), listen);
}

// The pass that failed has changed only some of the layers' entries, so all are given up.
void Generator::shrink() {
  if (engine_.ranks().size() > 1 && engine_.model.parameters().shard_config().stage == 3)
    throw NeedsSmallerLayout(
        "generation ran out of memory, and goes on with fewer sequences at once");
  std::int64_t sequences = 0;
  for (const Entry& entry : running_) sequences += entry.request.decoding->num_beams;
  limits_.sequences = sequences / 2;
  limits_.cached_tokens =
      running_.size() > 1
          ? std::min(limits_.cached_tokens, 2 * pages_in_use() * ops::kPageTokens) / 2
          : 0;
  limits_.tokens_per_pass =
      std::max<std::int64_t>(limits_.tokens_per_pass / (running_.size() > 1 ? 2 : 4), 1);
  while (!running_.empty()) set_last_aside();
  reader_.clear();
  release_free_memory(engine_.model.device());
}

void Generator::advance(const std::vector<Search*>& searches,
                        std::vector<std::vector<Candidate>> choices, const Listener& listen) {
  for (std::size_t at = 0; at < searches.size(); ++at)
    searches[at]->advance(std::move(choices[at]));
  const std::set<const Search*> advanced(searches.begin(), searches.end());
  running_.remove_if([&](Entry& entry) {
    Search& search = *entry.search;
    const bool has_ended = search.beams().empty();
    if (!advanced.contains(&search)) return false;
    if (!has_ended && engine_.model.architecture().switches_rope_at(search.length()))
      search.forget();
    listen(entry.id, search.answer(), has_ended);
    is_crowded_ &= !has_ended;
    return has_ended;
  });
}

}  // namespace hone::train
