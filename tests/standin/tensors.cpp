// Making, viewing and copying tensors on the stand-in device.
#include <ATen/EmptyTensor.h>
#include <ATen/NativeFunctions.h>
#include <torch/library.h>

#include <list>

#include "tests/standin/machine.h"
#include "tests/standin/memory.h"

namespace hone::standin {
namespace {

using at::Tensor;
constexpr c10::DispatchKeySet kOnDevice(c10::DispatchKey::CUDA);

at::ScalarType checked(std::optional<at::ScalarType> dtype) {
  TORCH_CHECK(dtype != at::kDouble || kCards[current_stream().device_index()].capability > 0,
              "this device has no fp64");
  return dtype.value_or(at::kFloat);
}

Tensor empty(at::IntArrayRef shape, std::optional<at::ScalarType> dtype,
             std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
             std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard on_its_card(device);
  return at::detail::empty_generic(shape, device_allocator(), kOnDevice, checked(dtype), format);
}

Tensor empty_strided(at::IntArrayRef shape, at::IntArrayRef strides,
                     std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                     std::optional<at::Device> device, std::optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard on_its_card(device);
  return at::detail::empty_strided_generic(shape, strides, device_allocator(), kOnDevice,
                                           checked(dtype));
}

// ATen only resizes outputs, so the values need not be kept.
const Tensor& resize(const Tensor& tensor, at::IntArrayRef shape,
                     std::optional<at::MemoryFormat> /*format*/) {
  if (tensor.sizes() != shape) {
    TORCH_CHECK(tensor.numel() == 0, "the stand-in device resizes only empty tensors");
    c10::TensorImpl& inner = *tensor.unsafeGetTensorImpl();
    inner.set_storage_keep_dtype(at::empty(shape, tensor.options()).storage());
    inner.set_storage_offset(0);
    inner.set_sizes_contiguous(shape);
  }
  return tensor;  // NOLINT(bugprone-return-const-ref-from-parameter): ATen sets the signature.
}

// A copy between pinned memory and the device that the host has not waited for. It keeps the host's
// tensor, as the caching allocator would.
struct Transfer {
  Tensor on_host;
  // The bytes that were sent, or that are to arrive.
  Tensor bytes;
  bool is_to_host;

  Tensor bytes_on_host() const {
    return at::from_blob(on_host.data_ptr(), {bytes.numel()}, at::kByte);
  }
  void check_unchanged() const {
    TORCH_CHECK(bytes_on_host().equal(bytes),
                "the host changed pinned memory that a copy may still be reading");
  }
};

std::list<std::shared_ptr<Transfer>>& transfers() {
  static auto& all = *new std::list<std::shared_ptr<Transfer>>();
  return all;
}

std::vector<std::shared_ptr<Transfer>> transfers_of(const Tensor& on_host, bool is_to_host) {
  std::vector<std::shared_ptr<Transfer>> found;
  for (const auto& transfer : transfers()) {
    if (transfer->is_to_host == is_to_host && transfer->on_host.is_alias_of(on_host))
      found.push_back(transfer);
  }
  return found;
}

void begin_transfer(const Tensor& on_host, bool is_to_host, Ticket work) {
  const Tensor bytes =
      at::from_blob(on_host.data_ptr(), {static_cast<std::int64_t>(on_host.nbytes())}, at::kByte);
  const auto transfer = transfers().emplace_back(
      std::make_shared<Transfer>(on_host.variable_data(), bytes.clone(), is_to_host));
  if (is_to_host) bytes.fill_(0xff);
  on_arrival(work, [transfer] {
    if (transfers().remove(transfer) == 0) return;
    if (transfer->is_to_host) {
      transfer->bytes_on_host().copy_(transfer->bytes);
    } else {
      transfer->check_unchanged();
    }
  });
}

// Only a plain copy of pinned memory runs beside the host.
bool runs_ahead(const Tensor& on_host, const Tensor& on_device) {
  return is_pinned(on_host.data_ptr()) && on_host.is_contiguous() &&
         on_host.scalar_type() == on_device.scalar_type();
}

void copy_to_host(const Tensor& to, const Tensor& from, bool non_blocking, Ticket work) {
  const bool is_late = non_blocking && runs_ahead(to, from);
  if (!is_late) wait_for(current_stream(), "copy to the host");
  // The stream is done with what it sent from there.
  for (const auto& earlier : transfers_of(to, /*is_to_host=*/false)) {
    earlier->check_unchanged();
    transfers().remove(earlier);
  }
  at::native::copy_(const_cast<Tensor&>(to), reachable(from, work), false);
  if (is_late) begin_transfer(to, /*is_to_host=*/true, work);
}

void copy_to_device(const Tensor& to, const Tensor& from, bool non_blocking, Ticket work) {
  if (!non_blocking) wait_for(current_stream(), "copy to the device");
  // The stream sees what it has put there itself, though the host does not yet.
  const auto arriving = transfers_of(from, /*is_to_host=*/true);
  const bool is_direct = non_blocking && runs_ahead(from, to);
  for (const auto& transfer : arriving) {
    if (is_direct) transfer->bytes_on_host().copy_(transfer->bytes);
  }
  reachable(to, work).copy_(from);
  for (const auto& transfer : arriving) transfer->bytes_on_host().fill_(0xff);
  if (is_direct && arriving.empty()) begin_transfer(from, /*is_to_host=*/false, work);
}

Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.numel() == 0 || to.is_same(from)) return to;
  const auto lock = lock_machine();
  const at::AutoDispatchBelowADInplaceOrView without_autograd;
  const c10::DeviceGuard on_its_card((to.is_cuda() ? to : from).device());
  const Ticket work = enqueue(current_stream());
  charge("aten::copy_", static_cast<std::int64_t>((to.is_cuda() ? to.nbytes() : 0) +
                                                  (from.is_cuda() ? from.nbytes() : 0)));
  if (to.is_cpu()) {
    copy_to_host(to, from, non_blocking, work);
  } else if (from.is_cpu()) {
    copy_to_device(to, from, non_blocking, work);
  } else {
    TORCH_CHECK(to.device() == from.device(), "a job has one card, and copies from ", from.device(),
                " to ", to.device());
    const Tensor source = reachable(from, work);
    reachable(to, work).copy_(to.is_alias_of(from) ? source.clone() : source);
  }
  return to;
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("copy_", copy);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
}

}  // namespace
}  // namespace hone::standin
