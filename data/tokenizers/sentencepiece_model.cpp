#include "data/tokenizers/sentencepiece_model.h"

#include <dlfcn.h>

#include "common/base/error.h"
#include "common/base/files.h"
#include "data/tokenizers/sentencepiece_module.h"

namespace hone::data {
namespace {

// Two packages cannot own one file, so each has its own copy in that folder, and any will do.
const HoneSentencePiece& sentencepiece() {
  static const auto* const kModule = [] {
    const fs::path folder =
        fs::canonical("/proc/self/exe").parent_path() / "../lib/hone/sentencepiece";
    const std::vector<fs::path> copies = list_folder(folder);
    if (copies.empty())
      fail(Code::kFailedPrecondition, "Marian's tokenizer needs Hone's module in {}",
           folder.lexically_normal().string());
    void* library = ::dlopen(copies.front().c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_DEEPBIND);
    const void* table = library ? ::dlsym(library, "hone_sentencepiece") : nullptr;
    if (!table)
      fail(Code::kFailedPrecondition, "Marian's tokenizer needs the package libsentencepiece0: {}",
           ::dlerror());
    return static_cast<const HoneSentencePiece*>(table);
  }();
  return *kModule;
}

}  // namespace

SentencePieceModel::SentencePieceModel(std::string_view content, const std::string& name)
    : model_(sentencepiece().open(content.data(), content.size()), sentencepiece().close) {
  if (!model_) refuse("{} is not a SentencePiece model", name);
}

std::vector<std::string> SentencePieceModel::split(std::string_view text) const {
  std::vector<std::string> pieces;
  const auto take = [](void* list, const char* piece, std::size_t size) {
    static_cast<std::vector<std::string>*>(list)->emplace_back(piece, size);
  };
  if (!sentencepiece().split(model_.get(), text.data(), text.size(), &pieces, take))
    refuse("the text cannot be tokenised");
  return pieces;
}

}  // namespace hone::data
