#include "worker/model/weights/stored_4bit.h"

#include "common/base/json.h"
#include "worker/ops/dispatch.h"

namespace hone::models {
namespace {

using Format = ops::PackedRows::Format;
using Kind = ops::Codebook::Kind;

const StoredTensor& stored_as(const StoredTensors& tensors, const std::string& name) {
  if (!tensors.contains(name)) refuse("the model lacks {}", name);
  return tensors.at(name);
}

Fields quant_state(const StoredTensors& tensors, const std::string& weight) {
  const std::string name = weight + arch::kQuantState;
  return {parse_object(stored_as(tensors, name).bytes, name), name};
}

}  // namespace

Format stored_format(const arch::StoredWeights& stored, const std::string& weight) {
  if (stored.tensors().contains(weight + arch::kMxfp4Codes)) return Format::kMxfp4;
  if (!stored.is_in_4_bits(weight)) return Format::kDense;
  return stored.tensors().contains(weight + ".nested_absmax") ? Format::kNested : Format::kNf4;
}

std::vector<std::int64_t> shape_in_nf4(const StoredTensors& tensors, const std::string& weight) {
  auto shape = quant_state(tensors, weight).require<std::vector<std::int64_t>>("shape");
  const auto values = 2 * std::ssize(stored_as(tensors, weight).bytes);
  if (shape.size() != 2 || shape[0] < 1 || values % shape[0] != 0 ||
      shape[1] != values / shape[0] || values % kernels::kNf4Block != 0)
    refuse("{} does not have the shape that its quant_state gives", weight);
  return shape;
}

void load_packed(const StoredTensors& tensors, const std::string& weight,
                 const ops::PackedRows& rows) {
  const auto find = [&](const std::string& ending) -> const StoredTensor& {
    return stored_as(tensors, weight + ending);
  };
  if (rows.format == Format::kMxfp4) {
    for (const auto& [to, ending] : {std::pair(rows.values, arch::kMxfp4Codes),
                                     std::pair(rows.block_scales, arch::kMxfp4Scales)})
      to.view(find(ending).shape).copy_(view_of(find(ending), find(ending).shape));
    return;
  }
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
  Fields state = quant_state(tensors, weight);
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
