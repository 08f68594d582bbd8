#include "worker/ops/nf4.h"

#include "worker/ops/dispatch.h"

namespace hone::ops {
namespace {

using Format = PackedRows::Format;
using kernels::kCodeGroup;
using kernels::kNf4Block;

constexpr std::int64_t kByteAlignment = 16;

const Codebook& nf4_book(const Tensor& on) {
  return Codebook::of(Codebook::Kind::kNf4, on.device());
}
const Codebook& scale_book(const Tensor& on) {
  return Codebook::of(Codebook::Kind::kSigned, on.device());
}

// The twins go through a matrix in so many blocks at a time, to keep their temporaries small.
std::int64_t blocks_at_once(const KernelPlan& plan) { return 2 * plan.piece_values() / kNf4Block; }

Tensor blocks_from(const KernelPlan& plan, const Tensor& all, std::int64_t first) {
  return all.slice(0, first, first + blocks_at_once(plan));
}

void expand_plain(const KernelPlan& plan, const PackedRows& part, const Tensor& out) {
  const Tensor& table = nf4_book(out).values();
  // Both values of a byte are fetched as one 64-bit word.
  const Tensor pairs = at::cartesian_prod({table, table}).view(at::kLong).view(-1);
  const Tensor scales = part.format == Format::kNf4
                            ? part.block_scales
                            : scale_book(out).decode(part.nested_scales).view(-1).add_(part.offset);
  const Tensor blocks = out.view({-1, kNf4Block});
  for (std::int64_t first = 0; first < blocks.size(0); first += blocks_at_once(plan)) {
    Tensor piece = blocks_from(plan, blocks, first);
    const Tensor values =
        pairs.index_select(0, blocks_from(plan, part.values, first).view(-1).to(at::kInt));
    at::mul_out(piece, values.view(at::kFloat).view(piece.sizes()),
                scales.narrow(0, first, piece.size(0)).unsqueeze(1));
  }
}

void expand_kernel(const PackedRows& part, const Tensor& out) {
  const bool nested = part.format == Format::kNested;
  launch(
      kernels::Nf4Expand{
          .element = element_of(out),
          .count = out.numel(),
          .codes = part.values.data_ptr<std::uint8_t>(),
          .table = floats_of(nf4_book(out).values()),
          .scales = floats_of(nested ? part.nested_scales.scales : part.block_scales),
          .scale_codes = nested ? part.nested_scales.codes.data_ptr<std::uint8_t>() : nullptr,
          .scale_table = floats_of(scale_book(out).values()),
          .offset = floats_of(part.offset),
          .out = data_of(out)},
      stream_of(out));
}

}  // namespace

void PackedRows::place(const Tensor& buffer, std::int64_t& next, at::ScalarType dtype) {
  const auto take = [&](at::IntArrayRef shape, at::ScalarType type) {
    const auto bytes =
        static_cast<std::int64_t>(c10::multiply_integers(shape) * at::elementSize(type));
    const std::int64_t start =
        std::exchange(next, next + (bytes + kByteAlignment - 1) / kByteAlignment * kByteAlignment);
    return buffer.defined() ? buffer.narrow(0, start, bytes).view(type).view(shape) : Tensor();
  };
  const std::int64_t blocks = rows * columns / kNf4Block;
  const std::int64_t groups = (blocks + kCodeGroup - 1) / kCodeGroup;
  values = format == Format::kDense ? take({rows, columns}, dtype)
                                    : take({blocks, kNf4Block / 2}, at::kByte);
  if (format == Format::kNf4) block_scales = take({blocks}, at::kFloat);
  if (format != Format::kNested) return;
  nested_scales = {take({groups, kCodeGroup}, at::kByte), take({groups}, at::kFloat)};
  offset = take({1}, at::kFloat);
}

Tensor PackedRows::place_alone(at::Device device, at::ScalarType dtype) {
  std::int64_t size = 0;
  place({}, size, dtype);
  Tensor buffer = at::zeros({std::exchange(size, 0)}, at::TensorOptions(device).dtype(at::kByte));
  place(buffer, size, dtype);
  return buffer;
}

void PackedRows::assign(const KernelPlan& plan, const Tensor& matrix, at::ScalarType dtype) const {
  if (format == Format::kDense) return void(values.copy_(matrix));
  const Tensor blocks = matrix.view({-1, kNf4Block});
  const Tensor scales =
      format == Format::kNf4 ? block_scales : at::empty({blocks.size(0)}, values.device());
  for (std::int64_t first = 0; first < blocks.size(0); first += blocks_at_once(plan)) {
    const Coded piece = nf4_book(values).encode(
        blocks_from(plan, blocks, first).to(values.device(), dtype).to(at::kFloat));
    const Tensors halves = piece.codes.unflatten(1, {-1, 2}).unbind(2);
    blocks_from(plan, values, first).copy_(halves[0] * 16 + halves[1]);
    blocks_from(plan, scales, first).copy_(piece.scales);
  }
  if (format == Format::kNf4) return;
  // An fp32 mean would depend on the device and its threads.
  offset.copy_((plan.has_fp64 ? scales : scales.cpu()).mean(at::kDouble));
  const Tensor centred =
      at::constant_pad_nd(scales - offset, {0, nested_scales.codes.numel() - scales.numel()});
  nested_scales.assign(scale_book(values).encode(centred.view({-1, kCodeGroup})));
}

Tensor expand(const KernelPlan& plan, const PackedMatrix& matrix, at::ScalarType dtype) {
  std::vector<std::int64_t> rows;
  for (const PackedRows& part : matrix) rows.push_back(part.rows);
  Tensor whole =
      matrix.front().values.new_empty({c10::sum_integers(rows), matrix.front().columns}, dtype);
  const Tensors outs = whole.split_with_sizes(rows);
  for (std::size_t i = 0; i < matrix.size(); ++i) {
    if (matrix[i].format == Format::kDense) {
      outs[i].copy_(matrix[i].values);
    } else if (plan.has(Kernel::kNf4)) {
      expand_kernel(matrix[i], outs[i]);
    } else {
      expand_plain(plan, matrix[i], outs[i]);
    }
  }
  return whole;
}

}  // namespace hone::ops
