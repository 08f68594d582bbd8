#include "worker/model/weights/stored_nf4.h"

#include "common/base/json.h"
#include "worker/ops/dispatch.h"

namespace hone::models {
namespace {

using Format = ops::PackedRows::Format;
using Kind = ops::Codebook::Kind;

}  // namespace

Format stored_format(const arch::StoredWeights& stored, const std::string& weight) {
  if (!stored.is_in_4_bits(weight)) return Format::kDense;
  return stored.tensors().contains(weight + ".nested_absmax") ? Format::kNested : Format::kNf4;
}

void load_packed(const StoredTensors& tensors, const std::string& weight,
                 const ops::PackedRows& rows) {
  const auto find = [&](const std::string& ending) -> const StoredTensor& {
    if (!tensors.contains(weight + ending)) refuse("the model lacks {}{}", weight, ending);
    return tensors.at(weight + ending);
  };
  // Whatever type they are stored as, the codes are bytes.
  const auto copy_bytes = [&](const Tensor& to, const std::string& ending, std::int64_t count) {
    const std::string_view bytes = find(ending).bytes;
    to.view(-1)
        .narrow(0, 0, count)
        .copy_(view_of({{weight + ending, "U8", {std::ssize(bytes)}}, bytes}, {count}));
  };
  const auto check_table = [&](const std::string& ending, Kind kind) {
    const Tensor& ours = ops::Codebook::of(kind, at::kCPU).values();
    if (!weight_of(find(ending), ours.sizes()).to(at::kFloat).allclose(ours))
      refuse("{}{} is not bitsandbytes' usual table", weight, ending);
  };
  Fields state(parse_object(find(arch::kQuantState).bytes, weight + arch::kQuantState),
               weight + arch::kQuantState);
  if (state.require<std::vector<std::int64_t>>("shape") != std::vector{rows.rows, rows.columns})
    refuse("{} does not have the shape [{}, {}] that the config implies", weight, rows.rows,
           rows.columns);
  if (state.require<int>("blocksize") != kernels::kNf4Block ||
      state.get("nested_blocksize", kernels::kCodeGroup) != kernels::kCodeGroup)
    refuse("{}: Hone reads blocks of {} values, in groups of {}", weight, kernels::kNf4Block,
           kernels::kCodeGroup);

  const std::int64_t blocks = rows.values.size(0);
  check_table(".quant_map", Kind::kNf4);
  copy_bytes(rows.values, "", rows.values.numel());
  if (rows.format == Format::kNf4)
    return void(rows.block_scales.copy_(weight_of(find(".absmax"), {blocks})));
  check_table(".nested_quant_map", Kind::kSigned);
  copy_bytes(rows.nested_scales.codes, ".absmax", blocks);
  rows.nested_scales.scales.copy_(
      weight_of(find(".nested_absmax"), rows.nested_scales.scales.sizes()));
  rows.offset.fill_(state.require<double>("nested_offset"));
}

}  // namespace hone::models
