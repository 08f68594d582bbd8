#include "common/formats/pickle.h"

#include <cstring>
#include <map>

#include "common/base/error.h"

namespace hone {
namespace {

using Kind = Pickle::Value::Kind;

// A tensor takes about 40.
constexpr std::int64_t kMostOperations = 4'000'000;
constexpr std::size_t kMostArguments = 16;
constexpr std::size_t kLongestName = 200;

// Under the names that Python's pickletools gives them.
enum Opcode : std::uint8_t {
  kMark = '(',
  kEmptyTuple = ')',
  kStop = '.',
  kBinFloat = 'G',
  kBinInt = 'J',
  kBinInt1 = 'K',
  kBinInt2 = 'M',
  kNone = 'N',
  kBinPersId = 'Q',
  kReduce = 'R',
  kBinString = 'T',
  kShortBinString = 'U',
  kBinUnicode = 'X',
  kEmptyList = ']',
  kAppend = 'a',
  kBuild = 'b',
  kGlobal = 'c',
  kAppends = 'e',
  kBinGet = 'h',
  kLongBinGet = 'j',
  kBinPut = 'q',
  kLongBinPut = 'r',
  kSetItem = 's',
  kTuple = 't',
  kSetItems = 'u',
  kEmptyDict = '}',
  kProto = 0x80,
  kTuple1 = 0x85,
  kTuple2 = 0x86,
  kTuple3 = 0x87,
  kNewTrue = 0x88,
  kNewFalse = 0x89,
  kLong1 = 0x8a,
  kShortBinUnicode = 0x8c,
  kStackGlobal = 0x93,
  kMemoize = 0x94,
  kFrame = 0x95,
};

[[noreturn]] void refuse_form() { refuse("its pickle is not a dictionary of tensors"); }

}  // namespace

class Pickle::Reader {
 public:
  Reader(Pickle& pickle, std::string_view& bytes) : pickle_(pickle), bytes_(bytes) {}

  const Value* run() {
    for (std::int64_t count = 0; count < kMostOperations; ++count) {
      const auto opcode = static_cast<Opcode>(take<std::uint8_t>());
      if (opcode == kStop) return pop();
      if (!read_constant(opcode) && !build(opcode) && !use_memo(opcode)) {
        refuse(
            "it is not a dictionary of tensors in torch's format: its pickle has the code {:#04x}",
            static_cast<int>(opcode));
      }
    }
    refuse("its pickle has more than {} operations", kMostOperations);
  }

 private:
  bool read_constant(Opcode opcode) {
    switch (opcode) {
      case kProto:
        take(1);
        return true;
      case kFrame:
        take(8);
        return true;
      case kNone:
        return push({});
      case kBinFloat:
        take(8);
        return push({});
      case kNewTrue:
      case kNewFalse:
        return push({Kind::kInteger, opcode == kNewTrue ? 1 : 0});
      case kBinInt:
        return push({Kind::kInteger, take<std::int32_t>()});
      case kBinInt1:
        return push({Kind::kInteger, take<std::uint8_t>()});
      case kBinInt2:
        return push({Kind::kInteger, take<std::uint16_t>()});
      case kLong1:
        return push_long(take(take<std::uint8_t>()));
      case kBinString:
      case kBinUnicode:
        return push({Kind::kText, 0, take(take<std::uint32_t>())});
      case kShortBinString:
      case kShortBinUnicode:
        return push({Kind::kText, 0, take(take<std::uint8_t>())});
      case kGlobal: {
        const std::string_view module = take_line();
        return push_name(module, take_line());
      }
      default:
        return false;
    }
  }

  bool build(Opcode opcode) {
    switch (opcode) {
      case kMark:
        marks_.push_back(stack_.size());
        return true;
      case kEmptyTuple:
      case kEmptyList:
        return push({Kind::kSequence});
      case kEmptyDict:
        return push({Kind::kDictionary});
      case kTuple:
        return push({.kind = Kind::kSequence, .items = pop_to_mark()});
      case kTuple1:
      case kTuple2:
      case kTuple3:
        return push({.kind = Kind::kSequence, .items = pop(opcode - kTuple1 + 1)});
      case kAppend:
        return extend(Kind::kSequence, pop(1));
      case kAppends:
        return extend(Kind::kSequence, pop_to_mark());
      case kSetItem:
        return extend(Kind::kDictionary, pop(2));
      case kSetItems:
        return extend(Kind::kDictionary, pop_to_mark());
      case kBinPersId:
        return push({.kind = Kind::kReference, .items = pop(1)});
      // It would give a state dict its `_metadata`.
      case kBuild:
        pop();
        return true;
      case kStackGlobal: {
        const std::vector<Value*> parts = pop(2);
        return push_name(parts[0]->as(Kind::kText).text, parts[1]->as(Kind::kText).text);
      }
      case kReduce: {
        const std::vector<Value*> parts = pop(2);
        return push_call(parts[0]->as(Kind::kName).text, parts[1]->as(Kind::kSequence).items);
      }
      default:
        return false;
    }
  }

  bool use_memo(Opcode opcode) {
    if (opcode == kMemoize) {
      memo_.emplace(memo_.size(), top());
      return true;
    }
    const bool is_long = opcode == kLongBinGet || opcode == kLongBinPut;
    if (!is_long && opcode != kBinGet && opcode != kBinPut) return false;
    const std::size_t key = is_long ? take<std::uint32_t>() : take<std::uint8_t>();
    if (opcode == kBinPut || opcode == kLongBinPut) {
      memo_[key] = top();
    } else {
      if (!memo_.contains(key)) refuse_form();
      stack_.push_back(memo_[key]);
    }
    return true;
  }

  std::string_view take(std::size_t size) {
    if (size > bytes_.size()) refuse("it is cut short inside its pickle");
    return std::exchange(bytes_, bytes_.substr(size)).substr(0, size);
  }

  template <class Number>
  Number take() {
    Number number{};
    take(sizeof number).copy(reinterpret_cast<char*>(&number), sizeof number);
    return number;
  }

  std::string_view take_line() {
    const std::string_view line = take(bytes_.find('\n'));
    take(1);
    return line;
  }

  bool push(Value value) {
    stack_.push_back(&pickle_.values_.emplace_back(std::move(value)));
    return true;
  }

  // One that does not fit, as the older format's magic number, reads as None.
  bool push_long(std::string_view digits) {
    if (digits.size() > sizeof(std::int64_t)) return push({});
    std::int64_t number = !digits.empty() && (digits.back() & 0x80) != 0 ? -1 : 0;
    std::memcpy(&number, digits.data(), digits.size());
    return push({Kind::kInteger, number});
  }

  bool push_name(std::string_view module, std::string_view name) {
    if (module.size() + name.size() > kLongestName) refuse_form();
    return push({Kind::kName, 0, pickle_.names_.emplace_back(fmt::format("{}.{}", module, name))});
  }

  bool push_call(std::string_view name, const std::vector<Value*>& arguments) {
    if (name == "collections.OrderedDict" && arguments.empty()) return push({Kind::kDictionary});
    if (!name.starts_with("torch._utils._rebuild_") || arguments.size() > kMostArguments)
      refuse("its pickle would call {}; Hone takes only tensors, and runs no code", name);
    return push({Kind::kCall, 0, name, arguments});
  }

  bool extend(Kind kind, const std::vector<Value*>& items) {
    if (top()->kind != kind || (kind == Kind::kDictionary && items.size() % 2 != 0)) refuse_form();
    top()->items.insert(top()->items.end(), items.begin(), items.end());
    return true;
  }

  Value* top() const {
    if (stack_.empty()) refuse_form();
    return stack_.back();
  }

  Value* pop() { return pop(1).front(); }

  std::vector<Value*> pop(std::size_t count) {
    if (count > stack_.size()) refuse_form();
    std::vector<Value*> items(stack_.end() - count, stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  std::vector<Value*> pop_to_mark() {
    if (marks_.empty() || marks_.back() > stack_.size()) refuse_form();
    const std::size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return pop(count);
  }

  Pickle& pickle_;
  std::string_view& bytes_;
  std::vector<Value*> stack_;
  std::vector<std::size_t> marks_;
  std::map<std::size_t, Value*> memo_;
};

const Pickle::Value& Pickle::Value::as(Kind wanted) const {
  if (kind != wanted) refuse_form();
  return *this;
}

const Pickle::Value& Pickle::Value::at(std::size_t index) const {
  if (index >= items.size()) refuse_form();
  return *items[index];
}

Pickle::Pickle(std::string_view& bytes) : root_(Reader(*this, bytes).run()) {}

}  // namespace hone
