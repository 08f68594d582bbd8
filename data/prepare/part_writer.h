#pragma once

#include <map>
#include <optional>
#include <unordered_map>

#include "common/spec/data_parts.h"
#include "data/examples/packer.h"
#include "data/examples/row_tokenizer.h"
#include "data/prepare/report.h"
#include "hone/v1/job.pb.h"

namespace hone::data {

// Cuts or packs the rows of one part, writes their tokens, and counts what became of them.
class PartWriter {
 public:
  // `training` is the writer whose rows these should not repeat, if any. It must outlive this one.
  PartWriter(const spec::DataPart& part, const v1::Job& job, std::int64_t max_length,
             const fs::path& file, const PartWriter* training);
  PartWriter(const PartWriter&) = delete;
  PartWriter& operator=(const PartWriter&) = delete;

  // Whether it has all that the job takes.
  bool is_full() const;
  // A repeat is one that a mixture asks for, and no duplicate.
  void add(std::int64_t place, EncodedRow row, bool is_repeat = false);
  std::int64_t rows() const { return report_.rows(); }
  // For the report, of a row that it has room for.
  void count_label(const std::string& name) { ++(*report_.mutable_labels())[name]; }
  // The report lacks the files.
  DataReport::Part finish();

 private:
  void count(const EncodedRow& row);
  void note_oddities(std::int64_t place, const EncodedRow& row);
  // Returns false if it is to be cut first.
  bool pack_uncut(std::int64_t place, const EncodedRow& row);
  void cut_and_write(std::int64_t place, EncodedRow& row);
  void cut_and_write_pair(std::int64_t place, EncodedRow& row);
  // `were_equal` is of its two sides before they were cut.
  void note_if_equal(std::int64_t place, const EncodedRow& pair, bool were_equal);
  void cut(TokenizedRow& example, const EncodedRow& row) const;
  void count_images(const TokenizedRow& example, const std::vector<RowImage>& images);
  void write(std::int64_t place, const TokenizedRow& example);

  spec::DataPart part_;
  spec::Method method_;
  std::int64_t max_length_;
  bool keeps_end_;
  // As `packing_strategy`; empty if each row goes by its shape.
  std::string strategy_;
  const PartWriter* training_;
  TokenWriter writer_;
  fs::path references_file_;
  nlohmann::json references_;
  std::optional<Packer> packer_;
  DataReport::Part report_;
  std::map<std::int64_t, std::int64_t> rows_by_length_;
  // The place of the first row with each hash of tokens.
  std::unordered_map<std::uint64_t, std::int64_t> seen_;
};

}  // namespace hone::data
