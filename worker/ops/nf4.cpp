#include "worker/ops/nf4.h"

#include "worker/ops/dispatch.h"

namespace hone::ops {
namespace {

using Format = PackedRows::Format;
using kernels::kCodeGroup;
using kernels::kMxfp4Block;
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

std::int64_t block_of(const PackedRows& part) {
  return part.format == Format::kMxfp4 ? kMxfp4Block : kNf4Block;
}

// For each byte, both of its values as one 64-bit word.
Tensor pairs_of(const PackedRows& part) {
  const auto words = [](const Tensor& pairs) { return pairs.view(at::kLong).view(-1); };
  const Tensor& table = nf4_book(part.values).values();
  if (part.format != Format::kMxfp4) return words(at::cartesian_prod({table, table}));
  const Tensor sizes = at::tensor({0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F});
  const Tensor fp4 = at::cat({sizes, -sizes});
  return words(at::cartesian_prod({fp4, fp4}).flip(1)).to(table.device(), /*non_blocking=*/true);
}

// In fp32, for the blocks from `begin` up to `end`.
Tensor scales_of(const PackedRows& part, std::int64_t begin, std::int64_t end) {
  if (part.format == Format::kNf4) return part.block_scales.slice(0, begin, end);
  if (part.format == Format::kMxfp4) {
    // The least is a subnormal number.
    const Tensor exponents = part.block_scales.slice(0, begin, end).to(at::kInt);
    return exponents.mul_(1 << 23).clamp_min_(1 << 22).view(at::kFloat);
  }
  const Coded groups = part.nested_scales.slice(begin / kCodeGroup, (end - 1) / kCodeGroup + 1);
  const Tensor centred = scale_book(part.values).decode(groups).view(-1);
  return centred.narrow(0, begin % kCodeGroup, end - begin).add_(part.offset);
}

void expand_plain(const KernelPlan& plan, const PackedRows& part, std::int64_t first_block,
                  const Tensor& out) {
  const Tensor pairs = pairs_of(part);
  const Tensor blocks = out.view({-1, block_of(part)});
  const Tensor codes = part.values.narrow(0, first_block, blocks.size(0));
  const Tensor scales = scales_of(part, first_block, first_block + blocks.size(0));
  for (std::int64_t first = 0; first < blocks.size(0); first += blocks_at_once(plan)) {
    Tensor piece = blocks_from(plan, blocks, first);
    const Tensor values =
        pairs.index_select(0, blocks_from(plan, codes, first).view(-1).to(at::kInt));
    at::mul_out(piece, values.view(at::kFloat).view(piece.sizes()),
                blocks_from(plan, scales, first).unsqueeze(1));
  }
}

void expand_kernel(const PackedRows& part, std::int64_t first_block, const Tensor& out) {
  const std::int64_t blocks = out.numel() / block_of(part);
  const auto bytes_from = [](const Tensor& bytes, std::int64_t first) {
    return bytes.const_data_ptr<std::uint8_t>() + first * bytes.stride(0);
  };
  if (part.format == Format::kMxfp4) {
    return run_kernel(
        kernels::Mxfp4Expand{element_of(out), out.numel(), bytes_from(part.values, first_block),
                             bytes_from(part.block_scales, first_block), data_of(out)},
        out, blocks);
  }
  const bool nested = part.format == Format::kNested;
  run_kernel(
      kernels::Nf4Expand{
          .element = element_of(out),
          .count = out.numel(),
          .first_block = first_block,
          .codes = bytes_from(part.values, 0),
          .table = floats_of(nf4_book(out).values()),
          .scales = floats_of(nested ? part.nested_scales.scales : part.block_scales),
          .scale_codes = nested ? bytes_from(part.nested_scales.codes, 0) : nullptr,
          .scale_table = floats_of(scale_book(out).values()),
          .offset = floats_of(part.offset),
          .out = data_of(out)},
      out, blocks);
}

std::int64_t rows_at_once(const KernelPlan& plan, const PackedRows& part) {
  return std::max<std::int64_t>(2 * plan.piece_values() / part.columns, 1);
}

// A GPU converts as it multiplies, and needs no pieces.
void expand_int8(const KernelPlan& plan, const PackedRows& part, std::int64_t first,
                 const Tensor& out) {
  for (Tensor& piece : out.split(plan.is_cpu ? rows_at_once(plan, part) : out.size(0))) {
    const std::int64_t end = first + piece.size(0);
    at::mul_out(piece, part.values.slice(0, first, end),
                part.block_scales.slice(0, first, end).unsqueeze(1));
    first = end;
  }
}

// bitsandbytes first rounds any matrix to fp16.
void assign_int8(const KernelPlan& plan, const PackedRows& part, const Tensor& matrix,
                 at::ScalarType dtype) {
  const std::int64_t count = rows_at_once(plan, part);
  for (std::int64_t first = 0; first < part.rows; first += count) {
    const auto piece = [&](const Tensor& all) { return all.slice(0, first, first + count); };
    const Tensor rows = piece(matrix).to(part.values.device(), dtype).to(at::kHalf).to(at::kFloat);
    const Tensor largest = rows.abs().amax(1);
    piece(part.values).copy_((rows * (127 / largest).nan_to_num_(0, 0).unsqueeze(1)).round_());
    piece(part.block_scales).copy_(largest / 127);
  }
}

void expand_into(const KernelPlan& plan, const PackedRows& part, std::int64_t first_row,
                 const Tensor& out) {
  if (part.format == Format::kDense)
    return void(out.copy_(part.values.narrow(0, first_row, out.size(0))));
  if (part.format == Format::kInt8) return expand_int8(plan, part, first_row, out);
  const std::int64_t first = first_row * part.columns;
  TORCH_CHECK(first % block_of(part) == 0 && out.numel() % block_of(part) == 0, "rows of ",
              part.columns, " values in 4 bits do not make whole blocks of ", block_of(part));
  if (plan.has(part.format == Format::kMxfp4 ? Kernel::kMxfp4 : Kernel::kNf4))
    return expand_kernel(part, first / block_of(part), out);
  expand_plain(plan, part, first / block_of(part), out);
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
  if (format == Format::kInt8) {
    values = take({rows, columns}, at::kChar);
    block_scales = take({rows}, at::kFloat);
    return;
  }
  const std::int64_t blocks = rows * columns / block_of(*this);
  const std::int64_t groups = (blocks + kCodeGroup - 1) / kCodeGroup;
  values = format == Format::kDense ? take({rows, columns}, dtype)
                                    : take({blocks, block_of(*this) / 2}, at::kByte);
  if (format == Format::kNf4) block_scales = take({blocks}, at::kFloat);
  if (format == Format::kMxfp4) block_scales = take({blocks}, at::kByte);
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
  if (format == Format::kInt8) return assign_int8(plan, *this, matrix, dtype);
  TORCH_CHECK(format != Format::kMxfp4, "MXFP4 is only ever read from a file");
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
  for (std::size_t i = 0; i < matrix.size(); ++i) expand_into(plan, matrix[i], 0, outs[i]);
  return whole;
}

Tensor expand_rows(const KernelPlan& plan, const PackedRows& part, std::int64_t first,
                   std::int64_t count, at::ScalarType dtype) {
  Tensor out = part.values.new_empty({count, part.columns}, dtype);
  expand_into(plan, part, first, out);
  return out;
}

}  // namespace hone::ops
