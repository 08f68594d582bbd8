#pragma once

#include "data/examples/row_tokenizer.h"
#include "data/files/row_file.h"
#include "data/prepare/mixture.h"
#include "data/prepare/prepare.h"

namespace hone::data {

// Goes through the rows that a part takes of its files, as often as it is asked to. It encodes them
// on several threads, and hands them over in order. Its arguments must outlive it.
class PartReader {
 public:
  struct Outcome {
    std::int64_t number;
    EncodedRow row;
    // Empty for a good row.
    std::string fault;
    // Which of the part's sources it is of, and how often the part has it.
    std::size_t source = 0;
    std::int64_t copies = 1;
  };
  using Encode = std::function<EncodedRow(const DataReport::File&, const RowFile&, Row)>;
  // Says whether to go on.
  using Use = std::function<bool(const DataReport::File&, Outcome&)>;

  struct Reading {
    google::protobuf::RepeatedPtrField<DataReport::File> files;
    // Why files could not be read to their end.
    std::vector<std::string> faults;
    bool has_running_text = false;
  };

  // It counts the rows first, if a slice, a mixture or `needs_counts` asks for that.
  PartReader(const Task& task, const spec::DataPart& part, const RowForm& form, const Fetch& fetch,
             bool needs_counts);

  const std::vector<Draw>& draws() const { return draws_; }
  Reading read(const Encode& encode, const Use& use) const;

 private:
  std::int64_t count(int source, int slice) const;
  // `place` is the last one that has been given.
  void read_slice(int source, int slice, const Encode& encode, const Use& use, Reading& reading,
                  std::int64_t& place) const;
  void read_file(const RowFile& file, const std::function<EncodedRow(Row)>& encode,
                 const std::function<bool(Outcome&)>& use) const;

  const Task& task_;
  const spec::DataPart& part_;
  const RowForm& form_;
  const Fetch& fetch_;
  std::vector<Draw> draws_;
};

}  // namespace hone::data
