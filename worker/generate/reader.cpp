#include "worker/generate/reader.h"

#include <ranges>

#include "worker/ops/transfer.h"

namespace hone::train {
namespace {

using RowNumbers = std::vector<std::int32_t>;

// Returns its rows.
std::int64_t enlarge(std::int64_t& capacity, const PagePool& pool, std::int64_t most) {
  if (pool.made() > capacity) capacity = std::max(pool.made(), std::min(capacity * 3 / 2, most));
  return capacity * ops::kPageTokens;
}

// As int64; undefined for those that are empty.
ops::Tensors send_rows(const std::vector<const RowNumbers*>& lists, at::Device device) {
  RowNumbers all;
  for (const RowNumbers* list : lists) all.insert(all.end(), list->begin(), list->end());
  const Tensor sent = ops::host_buffer({std::ssize(all)}, at::kLong, device);
  std::ranges::copy(all, sent.data_ptr<std::int64_t>());
  const Tensor arrived = sent.to(device, /*non_blocking=*/true);
  ops::Tensors tensors;
  for (std::int64_t first = 0; const RowNumbers* list : lists) {
    tensors.push_back(list->empty() ? Tensor() : arrived.narrow(0, first, std::ssize(*list)));
    first += std::ssize(*list);
  }
  return tensors;
}

// What a pass's sequences add up to on the host.
struct PassTables {
  BatchBuilder builder;
  PageList::Writes own;
  PageList::Writes sources;
  RowNumbers parents;
  RowNumbers fresh;
  // In the order in which they first appear.
  std::vector<std::pair<const models::GuestTerms*, RowNumbers>> adapters;

  void add(Search& search, std::int64_t end, models::CachedPass& pass) {
    PageList& source = search.source_pages();
    if (source.length() < std::ssize(search.source())) {
      builder.see_source(0, search.source());
      source.lengthen(std::ssize(search.source()), sources);
    }
    auto adapter = std::ranges::find(adapters, search.request().adapter,
                                     &decltype(adapters)::value_type::first);
    if (adapter == adapters.end())
      adapter = adapters.emplace(adapter, search.request().adapter, RowNumbers());
    for (Beam& beam : search.beams()) {
      const std::vector<std::int32_t> ids = search.unread_ids(beam, end);
      for (std::size_t at = 0; at < ids.size(); ++at)
        adapter->second.push_back(static_cast<std::int32_t>(own.rows.size() + at));
      beam.pages.lengthen(end, own);
      builder.add_continuation(ids, end - std::ssize(ids), end == search.length(), search.start(),
                               beam.pages.pages());
      pass.own.sequences.add(std::ssize(ids), static_cast<std::int32_t>(end), beam.pages.pages());
      pass.sources.sequences.add(std::ssize(ids), static_cast<std::int32_t>(source.length()),
                                 source.pages());
      pass.whole_lengths.push_back(search.length());
      const auto number = static_cast<std::int32_t>(parents.size());
      if (!beam.last_number) fresh.push_back(number);
      parents.push_back(std::exchange(beam.last_number, number).value_or(0));
    }
  }
};

}  // namespace

Tensor Reader::read(const std::vector<Reading>& readings, std::int64_t most_pages) {
  const models::Model& model = engine_.model;
  models::CachedPass pass{cache_};
  PassTables tables;
  for (const auto& [search, end] : readings) tables.add(*search, end, pass);
  if (std::ranges::equal(tables.parents, std::views::iota(0, std::ssize(tables.parents))))
    tables.parents.clear();

  std::vector<const RowNumbers*> lists = {&tables.own.rows,   &tables.own.copied,
                                          &tables.own.copies, &tables.sources.rows,
                                          &tables.parents,    &tables.fresh};
  for (const auto& [terms, rows] : tables.adapters) lists.push_back(&rows);
  const ops::Tensors sent = send_rows(lists, model.device());
  std::tie(pass.own.rows, pass.own.copied, pass.own.copies) = std::tie(sent[0], sent[1], sent[2]);
  std::tie(pass.sources.rows, pass.parents, pass.fresh) = std::tie(sent[3], sent[4], sent[5]);
  pass.own.capacity = enlarge(own_capacity_, own_, most_pages);
  pass.sources.capacity = enlarge(source_capacity_, sources_, most_pages);

  models::Batch batch = tables.builder.build(engine_).batch;
  batch.cached = &pass;
  for (auto rows = sent.end() - std::ssize(tables.adapters);
       const auto* terms : tables.adapters | std::views::keys)
    batch.guests.push_back({terms, tables.adapters.size() > 1 ? *rows++ : Tensor()});
  engine_.sharding.begin_pass(parallel::Sharding::Pass::kWithoutGradients);
  const Tensor states = model.forward(batch, engine_.sharding).states;
  return states.size(0) > 0 ? model.logits(states) : Tensor();
}

void Reader::clear() {
  cache_ = {};
  own_ = sources_ = {};
  own_capacity_ = source_capacity_ = 0;
}

}  // namespace hone::train
