// The C interface of a small shared module around the SentencePiece library.
//
// Debian 12's SentencePiece exports an older protobuf of its own, so a program that links both
// crashes as it starts. Only the module links it, and a program loads the module apart.
#pragma once

#include <cstddef>

extern "C" {

// The module exports one of these, named `hone_sentencepiece`.
struct HoneSentencePiece {
  // Null if the bytes are no model.
  void* (*open)(const char* bytes, std::size_t size);
  void (*close)(void* model);
  // Calls `take` for each piece of the text, and returns whether it succeeded. Any number of
  // threads may call it on one model.
  bool (*split)(const void* model, const char* text, std::size_t size, void* context,
                void (*take)(void* context, const char* piece, std::size_t size));
};
}
