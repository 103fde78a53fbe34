// What an operator needs of ONNX Runtime's C interface. Its wheel has no header, and the interface only grows.
#pragma once
#include <cstddef>
#include <cstdint>
#include <new>
#include <stdexcept>
#include <vector>

namespace ort {

constexpr uint32_t VERSION = 17;
enum Type : int { FLOAT = 1, UINT8 = 2, INT64 = 7 };
using Status = void*;  // Null for success.

// Places in OrtApi's table of functions.
enum Function {
  CreateStatus = 0, CreateCustomOpDomain = 26, CustomOpDomain_Add = 27, AddCustomOpDomain = 28,
  GetTensorMutableData = 51, GetDimensionsCount = 61, GetDimensions = 62, GetTensorTypeAndShape = 65,
  KernelContext_GetOutputCount = 89, KernelContext_GetInput = 90, KernelContext_GetOutput = 91,
  ReleaseTensorTypeAndShapeInfo = 99, KernelContext_ParallelFor = 274,
};

struct ApiBase { void* const* (*table_of_version)(uint32_t); };
inline void* const* table;

template <typename Result = Status, typename... Arguments>
Result call(Function function, Arguments... arguments) {
  return reinterpret_cast<Result (*)(Arguments...)>(table[function])(arguments...);
}

inline void check(Status status) {
  if (status) throw status;
}

template <typename Body>
Status as_status(Body body) {
  constexpr int FAIL = 1;
  try {
    body();
    return nullptr;
  } catch (Status status) {
    return status;
  } catch (const std::exception& error) {
    return call(CreateStatus, FAIL, error.what());
  }
}

using Shape = std::vector<int64_t>;

template <typename Element>
struct Tensor {
  Element* data;
  Shape shape;

  int64_t size() const {
    int64_t size = 1;
    for (int64_t each : shape) size *= each;
    return size;
  }
};

// One run of one node.
struct Context {
  void* handle;

  template <typename Element>
  Tensor<Element> input(size_t index) const {
    void *value, *description;
    size_t rank;
    check(call(KernelContext_GetInput, handle, index, &value));
    check(call(GetTensorTypeAndShape, value, &description));
    check(call(GetDimensionsCount, description, &rank));
    Shape shape(rank);
    check(call(GetDimensions, description, shape.data(), rank));
    call<void>(ReleaseTensorTypeAndShapeInfo, description);
    return {data<Element>(value), shape};
  }

  template <typename Element>
  Element* output(size_t index, const Shape& shape) const {
    void* value;
    check(call(KernelContext_GetOutput, handle, index, shape.data(), shape.size(), &value));
    return data<Element>(value);
  }

  size_t output_count() const {
    size_t count;
    check(call(KernelContext_GetOutputCount, handle, &count));
    return count;
  }

  // On the session's own threads.
  template <typename Job>
  void operator()(size_t count, Job job) const {
    const auto each = +[](void* job, size_t index) { (*static_cast<Job*>(job))(index); };
    check(call(KernelContext_ParallelFor, handle, each, count, size_t{0}, &job));
  }

 private:
  template <typename Element>
  static Element* data(void* value) {
    Element* data;
    check(call(GetTensorMutableData, value, &data));
    return data;
  }
};

struct Description {
  const char* name;
  void (*compute)(Context);
  std::vector<Type> inputs, outputs;
};

// It starts as OrtCustomOp does. An operator has no attributes or state, so it serves as its own kernel.
struct Operator {
  using Self = const Operator*;
  uint32_t version = VERSION;
  void* old_create_kernel = nullptr;
  const char* (*name)(Self) = [](Self self) { return self->description.name; };
  const char* (*provider)(Self) = [](Self) { return "CPUExecutionProvider"; };
  Type (*input_type)(Self, size_t) = [](Self self, size_t index) { return self->description.inputs[index]; };
  size_t (*input_count)(Self) = [](Self self) { return self->description.inputs.size(); };
  Type (*output_type)(Self, size_t) = [](Self self, size_t index) { return self->description.outputs[index]; };
  size_t (*output_count)(Self) = [](Self self) { return self->description.outputs.size(); };
  void* old_compute = nullptr;
  void (*destroy_kernel)(Self) = [](Self) {};
  int (*input_characteristic)(Self, size_t) = zero;                                       // Required.
  int (*output_characteristic)(Self, size_t) = [](Self, size_t index) { return int(index > 0); };  // Or optional.
  int (*input_memory)(Self, size_t) = zero;                                               // The default.
  void* variadic_arguments[4] = {};
  Status (*create_kernel)(Self, void*, void*, Self*) = [](Self self, void*, void*, Self* kernel) -> Status {
    *kernel = self;
    return nullptr;
  };
  Status (*compute)(Self, void*) = [](Self self, void* context) {
    return as_status([&] { self->description.compute({context}); });
  };
  void* optional_functions[7] = {};
  Description description;

  explicit Operator(Description description) : description(description) {}
  static int zero(Self, size_t) { return 0; }
};

}  // namespace ort

#define EXPORTED extern "C" __attribute__((visibility("default")))

inline void require(bool holds) {
  if (!holds) throw std::invalid_argument("the inputs of a lazyllm.cpu operator do not fit each other");
}
