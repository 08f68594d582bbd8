#include "data/rows/pair_rows.h"

#include <algorithm>
#include <array>

#include "common/base/text.h"

namespace hone::data {

Row as_completion(Row row, const v1::JobSpec& spec, bool has_encoder, bool needs_answer) {
  using Kind = Shape::Kind;
  static const Shape kCompletion{Kind::kCompletion, "", {"prompt", "completion"}, {}};
  const Kind kind = row.shape->kind;
  std::array<std::vector<std::string>, 2> names = {
      {{row.shape->required.front()}, {row.shape->required.back()}}};
  Json fields = Json::object();
  if (kind == Kind::kTranslation) {
    if (!spec.has_source_lang() || !spec.has_target_lang())
      fail(Code::kFailedPrecondition, "the rows are translations: set source_lang and target_lang");
    const Json texts = unquoted(row.fields["translation"]);
    if (!texts.is_object()) refuse("translation must map each language to its text");
    for (const auto& [language, text] : texts.items()) {
      if (!text.is_null()) fields[plain_name(language)] = text;
    }
    names = {names_of_language(spec.source_lang()), names_of_language(spec.target_lang())};
  } else if (kind == Kind::kPair || ((has_encoder || spec.has_source_prefix()) &&
                                     (kind == Kind::kCompletion || kind == Kind::kQuestion))) {
    fields = std::move(row.fields);
    if (fields.contains("context")) fields[names[0][0]] = request_of(fields, names[0][0]);
  } else {
    return row;
  }

  Row completion{&kCompletion, Json::object(), {}};
  for (std::size_t side = 0; side < names.size(); ++side) {
    const auto name =
        std::ranges::find_if(names[side], [&](const auto& key) { return fields.contains(key); });
    if (name != names[side].end()) {
      completion.fields[kCompletion.required[side]] =
          (side == 0 ? spec.source_prefix() : "") + text_of(fields[*name], *name);
    } else if (side == 0 || needs_answer) {
      refuse("it has no text in '{}'", names[side].back());
    }
  }
  return completion;
}

}  // namespace hone::data
