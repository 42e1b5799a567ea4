#include "python/arrays.h"

namespace py = pybind11;

namespace dro {
namespace {

// The layout of DLPack's DLManagedTensor.
struct ManagedTensor {
  void* data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
  void* manager;
  void (*deleter)(ManagedTensor*);
};

constexpr int32_t kCuda = 2, kCudaManaged = 13;
constexpr uint8_t kFloat = 2;

std::vector<int64_t> dense_strides(const std::vector<int64_t>& shape) {
  std::vector<int64_t> strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis > 1; --axis)
    strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
  return strides;
}

void release(ManagedTensor* tensor) {
  if (tensor->deleter) tensor->deleter(tensor);
}

}  // namespace

Array::Array(py::array array)
    : owner(std::make_shared<py::object>(array)),
      data(const_cast<void*>(array.data())),
      shape(array.shape(), array.shape() + array.ndim()),
      strides(dense_strides(shape)) {
  if (!py::isinstance<py::array_t<float, py::array::c_style>>(array)) {
    fail(Fault::input, "a host array must be C-ordered float32");
  }
}

Array::Array(py::capsule capsule) {
  auto* tensor = static_cast<ManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
  if (!tensor) throw py::error_already_set();
  capsule.set_name("used_dltensor");
  owner = std::shared_ptr<ManagedTensor>(tensor, release);
  if (tensor->device_type != kCuda && tensor->device_type != kCudaManaged) {
    fail(Fault::input, "a device array must be in CUDA memory");
  }
  if (tensor->code != kFloat || tensor->lanes != 1 || (tensor->bits != 32 && tensor->bits != 64)) {
    fail(Fault::input, "a GPU array must be float32 or float64");
  }
  data = static_cast<char*>(tensor->data) + tensor->byte_offset;
  shape.assign(tensor->shape, tensor->shape + tensor->ndim);
  strides = tensor->strides ? std::vector(tensor->strides, tensor->strides + tensor->ndim)
                            : dense_strides(shape);
  is_double = tensor->bits == 64;
  gpu = tensor->device_id;
}

Array::Array(Device& device, std::vector<int64_t> sizes)
    : shape(std::move(sizes)), strides(dense_strides(shape)), gpu(device.ordinal) {
  Entered entered(device);
  owner = device.allocate<float>(shape.at(0) * strides.at(0));
  data = owner.get();
}

py::capsule Array::to_dlpack() const {
  auto* held = new Array(*this);
  const auto deleter = [](ManagedTensor* tensor) {
    delete static_cast<Array*>(tensor->manager);
    delete tensor;
  };
  auto* tensor = new ManagedTensor{data,
                                   kCuda,
                                   gpu,
                                   int32_t(shape.size()),
                                   kFloat,
                                   uint8_t(is_double ? 64 : 32),
                                   1,
                                   held->shape.data(),
                                   held->strides.data(),
                                   0,
                                   held,
                                   deleter};
  // A consumer renames the capsule, and releases the tensor itself.
  return py::capsule(tensor, "dltensor", [](PyObject* capsule) {
    if (PyCapsule_IsValid(capsule, "dltensor"))
      release(static_cast<ManagedTensor*>(PyCapsule_GetPointer(capsule, "dltensor")));
  });
}

Trajectories Array::trajectories(const Engine& engine, int64_t count, int64_t first_frame,
                                 int64_t frames) const {
  const Spec& spec = engine.spec;
  if (gpu >= 0 && gpu != engine.device->ordinal) {
    fail(Fault::input, "the array is on cuda:", gpu, ", and the engine is not; move one of them");
  }
  const size_t time = shape.size() - 4;
  if (time > 1 || (time ? shape[0] : 1) != count || first_frame < 0 ||
      shape[time] < first_frame + frames || shape[time + 1] != int64_t(spec.channels.size()) ||
      shape[time + 2] != spec.nx || shape[time + 3] != spec.ny) {
    fail(Fault::input, "an array's shape does not fit the engine");
  }
  const int64_t* s = &strides[time];
  return {skip({data, {s[0], s[1], s[2], s[3]}, is_double, gpu >= 0}, first_frame * s[0]),
          strides[0]};
}

// Arrays from DLPack are asked to be ready on the legacy default stream.
void follow_producer(Batch& batch, const Array& array) {
  if (array.gpu < 0) return;
  Entered entered(*batch.engine->device);
  batch.copies().wait_for_stream(reinterpret_cast<void*>(1));
}

std::vector<py::ssize_t> frames_shape(const Spec& spec, std::vector<py::ssize_t> leading) {
  leading.insert(leading.end(), {py::ssize_t(spec.channels.size()), spec.nx, spec.ny});
  return leading;
}

}  // namespace dro
