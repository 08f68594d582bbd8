// Python's pickles, read as inert data. A call in one is noted and never made.
#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

namespace hone {

class Pickle {
 public:
  struct Value {
    enum class Kind {
      kNone,
      kInteger,
      kText,
      // A tuple or a list.
      kSequence,
      // Its items are keys and values in turn.
      kDictionary,
      // Its text is `module.name`.
      kName,
      // Its text is the name of what is called, and its items are the arguments.
      kCall,
      // Its one item names something that lies outside the pickle.
      kReference,
    };

    Kind kind = Kind::kNone;
    std::int64_t integer = 0;
    std::string_view text;
    // They may lead back to this value.
    std::vector<Value*> items;

    // These refuse a value of another kind, and an index past the end.
    const Value& as(Kind wanted) const;
    const Value& at(std::size_t index) const;
  };

  // Reads one pickle off the front of `bytes`, whose memory must outlive this. Refuses what a
  // dictionary of tensors has no need of.
  explicit Pickle(std::string_view& bytes);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  const Value& root() const { return *root_; }

 private:
  class Reader;

  std::deque<Value> values_;
  std::deque<std::string> names_;
  const Value* root_;
};

}  // namespace hone
