// Debian 12's SentencePiece exports an older protobuf of its own, so a program that links both
// crashes as it starts. The library is therefore opened apart, bound to its own symbols first. Its
// methods are virtual, which leaves only a constructor and a destructor to look up.
#include "data/tokenizers/sentencepiece_model.h"

#include <dlfcn.h>
#include <sentencepiece_processor.h>

#include <array>

#include "common/base/error.h"

namespace hone::data {
namespace {

using sentencepiece::SentencePieceProcessor;
using sentencepiece::util::Status;

void call(const char* method, void* object) {
  static void* const kLibrary =
      ::dlopen("libsentencepiece.so.0", RTLD_NOW | RTLD_LOCAL | RTLD_DEEPBIND);
  void* address = kLibrary ? ::dlsym(kLibrary, method) : nullptr;
  if (!address)
    fail(Code::kFailedPrecondition, "Marian's tokenizer needs the package libsentencepiece0");
  reinterpret_cast<void (*)(void*)>(address)(object);
}

std::shared_ptr<SentencePieceProcessor> make_processor() {
  void* memory = ::operator new(sizeof(SentencePieceProcessor));
  call("_ZN13sentencepiece22SentencePieceProcessorC1Ev", memory);
  return std::shared_ptr<SentencePieceProcessor>(static_cast<SentencePieceProcessor*>(memory));
}

template <class Operation>
bool succeeds(const Operation& operation) {
  alignas(Status) std::array<std::byte, sizeof(Status)> room;
  auto* status = new (room.data()) Status(operation());
  const bool is_ok = status->ok();
  call("_ZN13sentencepiece4util6StatusD1Ev", status);
  return is_ok;
}

}  // namespace

SentencePieceModel::SentencePieceModel(std::string_view content, const std::string& name)
    : processor_(make_processor()) {
  if (!succeeds([&] { return processor_->LoadFromSerializedProto(content); }))
    refuse("{} is not a SentencePiece model", name);
}

std::vector<std::string> SentencePieceModel::split(std::string_view text) const {
  std::vector<std::string> pieces;
  if (!succeeds([&] { return processor_->Encode(text, &pieces); }))
    refuse("the text cannot be tokenised");
  return pieces;
}

}  // namespace hone::data
