#include "data/tokenizers/sentencepiece_module.h"

#include <sentencepiece_processor.h>

#include <memory>

namespace {

using sentencepiece::SentencePieceProcessor;

void* open_model(const char* bytes, std::size_t size) {
  auto model = std::make_unique<SentencePieceProcessor>();
  return model->LoadFromSerializedProto({bytes, size}).ok() ? model.release() : nullptr;
}

void close_model(void* model) { delete static_cast<SentencePieceProcessor*>(model); }

bool split_text(const void* model, const char* text, std::size_t size, void* context,
                void (*take)(void*, const char*, std::size_t)) {
  std::vector<std::string> pieces;
  if (!static_cast<const SentencePieceProcessor*>(model)->Encode({text, size}, &pieces).ok())
    return false;
  for (const std::string& piece : pieces) take(context, piece.data(), piece.size());
  return true;
}

}  // namespace

extern "C" const HoneSentencePiece hone_sentencepiece = {open_model, close_model, split_text};
