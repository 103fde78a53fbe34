// The experts' operators, and the packing of their weights.
#pragma once
#include "custom_operator.h"
#include "experts.h"
#include "w8a8_experts.h"

// (rows, experts, factors, ...) -> result, as ExpertMatMul in docs/architecture.md.
// It calls multiply(routing, rows, result).
template <typename Input, typename Multiply>
void route(ort::Context context, int64_t count_of_experts, int64_t outputs, int64_t inputs, const float* steps,
           Multiply multiply) {
  const auto rows = context.input<Input>(0);
  const auto chosen = context.input<int64_t>(1);
  const auto factors = context.input<float>(2);
  require(rows.shape.size() == 3 && chosen.shape.size() == 3 && factors.shape == chosen.shape && chosen.size() > 0);
  require(rows.size() > 0 && rows.shape[0] == chosen.shape[0] && rows.shape[2] == inputs);
  require(inputs % LANES == 0 && outputs > 0 && outputs % experts::STRIP == 0);
  const int64_t count = chosen.size(), sources = rows.size() / inputs;
  require(count % sources == 0);
  for (int64_t pair = 0; pair < count; ++pair) require(0 <= chosen.data[pair] && chosen.data[pair] < count_of_experts);
  const experts::Routing routing(chosen.data, factors.data, steps, count, count_of_experts, sources,
                                 count / chosen.shape[2]);
  multiply(routing, rows.data, context.output<float>(0, {chosen.shape[0], chosen.shape[1], outputs}));
}

// `stack` is [experts, outputs, ...].
template <typename Matrix>
void multiply_by_experts(ort::Context context, const Matrix& matrix, const ort::Shape& stack) {
  route<float>(context, stack[0], stack[1], matrix.inputs, nullptr,
               [&](const auto& routing, const float* rows, float* result) {
                 context(stack[1] / experts::STRIP, experts::Call<Matrix>{matrix, routing, rows, result, stack[1]});
               });
}

void experts_in_floats(ort::Context context) {
  const auto stack = context.input<float>(3);
  require(stack.shape.size() == 3);
  multiply_by_experts(context, experts::InFloats{stack.data, stack.shape[2]}, stack.shape);
}

// (codes, experts, factors, packed, [experts, outputs, inputs], steps)
void experts_in_panels(ort::Context context) {
  const auto packed = context.input<panels::Line>(3);
  const auto shape = context.input<int64_t>(4);
  const auto steps = context.input<float>(5);
  require(shape.size() == 3 && reinterpret_cast<uintptr_t>(packed.data) % sizeof(Register) == 0);
  const int64_t count = shape.data[0], outputs = shape.data[1], inputs = shape.data[2];
  require(0 < count && count < packed.size() && 0 < outputs && outputs < packed.size() / count);
  require(0 < inputs && inputs <= panels::MOST_INPUTS && steps.size() * inputs == context.input<uint8_t>(0).size());
  const experts::InPanels stack{packed.data, inputs, outputs};
  require(count * stack.panel_count() * panels::W8A8::lines(inputs) * int64_t(sizeof(panels::Line)) == packed.size());
  route<uint8_t>(
      context, count, outputs, inputs, steps.data,
      [&](const auto& routing, const uint8_t* codes, float* result) { stack.run(routing, codes, result, context); });
}

void experts_in_blocks(ort::Context context) {
  constexpr int BLOCK = experts::InBlocks::BLOCK;
  const auto codes = context.input<uint8_t>(3), zero_points = context.input<uint8_t>(5);
  const auto scales = context.input<float>(4);
  const ort::Shape& shape = codes.shape;
  require(shape.size() == 4 && (shape[3] == BLOCK || shape[3] == BLOCK / 2) &&
          scales.size() * shape[3] == codes.size());
  const int64_t bits = shape[3] * 8 / BLOCK, inputs = shape[2] * BLOCK;
  require(inputs <= experts::MOST_INPUTS && zero_points.size() == shape[0] * shape[1] * ((shape[2] * bits + 7) / 8));
  const experts::InBlocks matrix{{nullptr, inputs}, codes.data, zero_points.data, scales.data, bits};
  multiply_by_experts(context, matrix, shape);
}

EXPORTED void pack_expert(const int8_t* codes, const float* scales, int64_t inputs, int64_t outputs,
                          panels::Line* packed) {
  panels::W8A8::pack_expert(codes, scales, inputs, outputs, packed);
}
