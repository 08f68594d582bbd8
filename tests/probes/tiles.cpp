// tiles MODEL IMAGE: writes the bytes of the tiles that the model's tower gets of the image.
#include <iostream>

#include "arch/architecture.h"
#include "arch/families/families.h"
#include "data/images/processor.h"

int main(int count, char** words) try {
  using namespace hone;
  if (count != 3) refuse("usage: tiles MODEL IMAGE");
  const data::ImageProcessor processor(data::read_image_settings(words[1]),
                                       *arch::read_architecture(words[1]).vision);
  for (const data::Tiles& tiles : processor.tiles_of(data::decode_image(read_file(words[2]))))
    std::cout << bytes_of(std::span(tiles));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
