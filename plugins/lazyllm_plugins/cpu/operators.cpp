// The operators of OPERATOR_DOMAIN, which the compiler is given. Each checks its shapes, since its kernel trusts them.
#include "attention.h"
#include "custom_operator.h"
#include "experts.h"
#include "importance.h"
#include "int4.h"
#include "int8_rows.h"
#include "recurrence.h"
#include "w8a8_experts.h"

namespace {

using ort::FLOAT, ort::INT64, ort::UINT8;

void require(bool holds) {
  if (!holds) throw std::invalid_argument("the inputs of a lazyllm.cpu operator do not fit each other");
}

// It appends to its inputs, the caches. `settings` is the scale, the window, whether to use integers, and any sinks.
void attend(ort::Context context) {
  const auto input = [&](size_t index) { return context.input<float>(index); };
  const auto queries = input(0), keys = input(1), values = input(2), key_cache = input(3), value_cache = input(4);
  const auto positions = input(5), key_positions = input(6), settings = input(7);
  const auto segments = context.input<attention::Segment>(8);
  const ort::Shape& cache = key_cache.shape;
  require(cache.size() == 4 && value_cache.shape == cache && attention::is_a_form(cache[3]) && keys.size() > 0);
  require(keys.size() == positions.size() * cache[1] * HEAD_SIZE && values.size() == keys.size());
  require(queries.size() > 0 && queries.size() % keys.size() == 0);
  const int64_t heads = queries.size() / keys.size() * cache[1];
  require(settings.size() == 3 || settings.size() == 3 + heads);
  require(segments.shape.size() == 2 && segments.shape[1] * sizeof(int64_t) == sizeof(attention::Segment));
  for (int64_t index = 0; index < segments.shape[0]; ++index) {
    const attention::Segment& each = segments.data[index];
    require(std::min({each.lane, each.first_row, each.rows - 1, each.first_slot, each.first_key_position}) >= 0);
    require(each.lane < cache[0] && each.filled() <= cache[2] && each.first_row + each.rows <= positions.size());
    require(each.first_key_position + each.filled() <= key_positions.size());
  }
  const attention::Call call{
      queries.data, keys.data, values.data, key_cache.data, value_cache.data, positions.data, key_positions.data,
      context.output<float>(0, queries.shape), heads, cache[1], cache[2], cache[3],
      settings.data[0], settings.data[1] ? settings.data[1] : INFINITY, settings.data[2] != 0,
      settings.size() > 3 ? settings.data + 3 : nullptr};
  attention::run(call, segments.data, segments.shape[0], context);
}

// (rows, smoothing) -> (codes, steps)
void quantise_rows(ort::Context context) {
  constexpr int64_t ROWS_A_JOB = 16;
  const auto rows = context.input<float>(0), smoothing = context.input<float>(1);
  const int64_t columns = smoothing.size();
  require(columns > 0 && columns % int8_rows::BLOCK == 0 && !rows.shape.empty() && rows.shape.back() == columns);
  ort::Shape one_a_row = rows.shape;
  one_a_row.back() = 1;
  uint8_t* codes = context.output<uint8_t>(0, rows.shape);
  float* steps = context.output<float>(1, one_a_row);
  const int64_t count = rows.size() / columns;
  context((count + ROWS_A_JOB - 1) / ROWS_A_JOB, [&](int64_t job) {
    for (int64_t row = job * ROWS_A_JOB; row < std::min(count, (job + 1) * ROWS_A_JOB); ++row)
      steps[row] = int8_rows::quantise(rows.data + row * columns, smoothing.data, columns, codes + row * columns, 128);
  });
}

// (rows, packed, widths, and for W8A8 the smoothing) -> a product for each width. A gated pair's width is negative.
template <typename Kind>
void multiply_by_panels(ort::Context context) {
  const auto rows = context.input<float>(0);
  const auto packed = context.input<panels::Line>(1);
  const auto widths = context.input<int64_t>(2);
  require(!rows.shape.empty() && widths.size() == int64_t(context.output_count()));
  const int64_t inputs = rows.shape.back();
  require(inputs > 0 && inputs % Kind::BLOCK == 0 && inputs <= panels::MOST_INPUTS);
  const float* smoothing = nullptr;
  if constexpr (std::is_same_v<Kind, panels::W8A8>) {
    const auto given = context.input<float>(3);
    require(given.size() == inputs), smoothing = given.data;
  }
  std::vector<panels::Result> results;
  for (int64_t index = 0; index < widths.size(); ++index) {
    ort::Shape shape = rows.shape;
    require(widths.data[index] && -packed.size() < widths.data[index] && widths.data[index] < packed.size());
    shape.back() = std::abs(widths.data[index]);
    results.push_back({{shape.back(), widths.data[index] < 0}, context.output<float>(index, shape)});
  }
  const panels::Call<Kind> call{packed.data, inputs, results};
  require(call.panel_count() * Kind::lines(inputs) * int64_t(sizeof(panels::Line)) == packed.size());
  require(reinterpret_cast<uintptr_t>(packed.data) % sizeof(Register) == 0);
  call.run(rows.data, rows.size() / inputs, smoothing, context);
}

// Returns its bytes. With null `parts` it does no more.
template <typename Kind>
int64_t pack_as(const void* parts, panels::Layout layout, int64_t inputs, panels::Line* packed) {
  if (parts) Kind::pack(static_cast<const typename Kind::Stored*>(parts), layout, inputs, packed);
  return layout.panels() * Kind::lines(inputs) * sizeof(panels::Line);
}

// (rows, experts, factors, ...) -> result, as ExpertMatMul in docs/formats.md. It calls multiply(routing, rows, result).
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
  const experts::Routing routing(chosen.data, factors.data, steps, count, count_of_experts, sources, count / chosen.shape[2]);
  multiply(routing, rows.data, context.output<float>(0, {chosen.shape[0], chosen.shape[1], outputs}));
}

// `stack` is [experts, outputs, ...].
template <typename Matrix>
void multiply_by_experts(ort::Context context, const Matrix& matrix, const ort::Shape& stack) {
  route<float>(context, stack[0], stack[1], matrix.inputs, nullptr, [&](const auto& routing, const float* rows, float* result) {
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
  route<uint8_t>(context, count, outputs, inputs, steps.data, [&](const auto& routing, const uint8_t* codes, float* result) {
    stack.run(routing, codes, result, context);
  });
}

void experts_in_blocks(ort::Context context) {
  constexpr int BLOCK = experts::InBlocks::BLOCK;
  const auto codes = context.input<uint8_t>(3), zero_points = context.input<uint8_t>(5);
  const auto scales = context.input<float>(4);
  const ort::Shape& shape = codes.shape;
  require(shape.size() == 4 && (shape[3] == BLOCK || shape[3] == BLOCK / 2) && scales.size() * shape[3] == codes.size());
  const int64_t bits = shape[3] * 8 / BLOCK, inputs = shape[2] * BLOCK;
  require(inputs <= experts::MOST_INPUTS && zero_points.size() == shape[0] * shape[1] * ((shape[2] * bits + 7) / 8));
  const experts::InBlocks matrix{{nullptr, inputs}, codes.data, zero_points.data, scales.data, bits};
  multiply_by_experts(context, matrix, shape);
}

// Inputs 2 and 3 of both recurrent operators: the state pool, to which they write, and each sequence's segment.
struct Sequences {
  ort::Tensor<float> pool;
  ort::Tensor<recurrence::Segment> segments;
  int64_t column;

  Sequences(ort::Context context, int64_t rows, int64_t column, int64_t columns)
      : pool(context.input<float>(2)), segments(context.input<recurrence::Segment>(3)), column(column) {
    require(pool.shape.size() == 2 && column >= 0 && column <= pool.shape[1] - columns);
    require(segments.shape.size() == 2 && segments.shape[1] * sizeof(int64_t) == sizeof(recurrence::Segment));
    int64_t next_row = 0;
    for (int64_t index = 0; index < count(); ++index) {
      const recurrence::Segment& each = segments.data[index];
      require(each.first_row == next_row && each.rows > 0 && each.rows <= rows && each.source != each.target);
      require(std::min(each.source, each.target) >= 0 && std::max(each.source, each.target) < pool.shape[0]);
      next_row += each.rows;
    }
    require(next_row == rows);
  }

  int64_t count() const { return segments.shape[0]; }
  float* state(int64_t row) const { return pool.data + row * pool.shape[1] + column; }
};

// (inputs, taps, pool, segments, [column, has_silu]) -> convolved
void convolve(ort::Context context) {
  constexpr int64_t ROWS_A_JOB = 16;
  const auto inputs = context.input<float>(0), taps = context.input<float>(1);
  const auto settings = context.input<int64_t>(4);
  require(inputs.shape.size() == 3 && inputs.shape[0] == 1 && taps.shape.size() == 2 && settings.size() == 2);
  const int64_t rows = inputs.shape[1], channels = inputs.shape[2], count = taps.shape[0] - 1;
  require(taps.shape[1] == channels && channels % recurrence::COLUMNS == 0 && 0 < count && count <= recurrence::MOST_TAPS);
  const Sequences sequences(context, rows, settings.data[0], (count - 1) * channels);
  const recurrence::Convolution convolution{taps.data, count, channels, settings.data[1] != 0};
  float* result = context.output<float>(0, inputs.shape);
  context((rows + ROWS_A_JOB - 1) / ROWS_A_JOB, [&](int64_t job) {
    const recurrence::Segment* each = sequences.segments.data;
    for (int64_t row = job * ROWS_A_JOB; row < std::min(rows, (job + 1) * ROWS_A_JOB); ++row) {
      while (row >= each->first_row + each->rows) ++each;
      const float *own = inputs.data + each->first_row * channels, *history = sequences.state(each->source);
      convolution.convolve(own, history, row - each->first_row, result + row * channels);
      if (row == each->first_row) convolution.remember(own, history, each->rows, sequences.state(each->target));
    }
  });
}

// (convolved, gates, pool, segments, settings) -> context
void scan(ort::Context context) {
  const auto inputs = context.input<float>(0), gates = context.input<float>(1);
  const auto given = context.input<recurrence::ScanSettings>(4);
  require(inputs.shape.size() == 3 && inputs.shape[0] == 1 && given.size() * sizeof(int64_t) == sizeof *given.data);
  const recurrence::ScanSettings& settings = *given.data;
  require(gates.shape.size() == 4 && gates.shape == ort::Shape{1, inputs.shape[1], 3, gates.shape[3]});
  const int64_t rows = inputs.shape[1], channels = inputs.shape[2], heads = gates.shape[3];
  require(std::min({heads, settings.key_heads, settings.key_size, settings.value_size}) > 0);
  require(heads % settings.key_heads == 0 && settings.key_size <= recurrence::MOST_KEY_SIZE);
  require(settings.value_size % recurrence::COLUMNS == 0 && settings.value_size <= channels / heads);
  const int64_t width = heads * settings.value_size, a_head = settings.key_size * settings.value_size;
  require(std::min({settings.first_query, settings.first_key, settings.first_value}) >= 0);
  require(std::max(settings.first_query, settings.first_key) <= channels - settings.key_heads * settings.key_size);
  require(settings.first_value <= channels - width);
  const Sequences sequences(context, rows, settings.column, heads * a_head);
  float* result = context.output<float>(0, {1, rows, width});
  context(sequences.count() * heads, [&](int64_t job) {
    const recurrence::Segment& each = sequences.segments.data[job / heads];
    const int64_t head = job % heads, row = each.first_row;
    recurrence::Scan(settings, heads, channels, head)
        .run(inputs.data + row * channels, gates.data + row * 3 * heads, each.rows,
             sequences.state(each.source) + head * a_head, sequences.state(each.target) + head * a_head,
             result + row * width);
  });
}

void* make_domain() {
  const std::vector<ort::Type> products(6, FLOAT);
  static const ort::Operator operators[] = {
      ort::Operator({"Attend", attend, {FLOAT, FLOAT, FLOAT, FLOAT, FLOAT, FLOAT, FLOAT, FLOAT, INT64}, {FLOAT}}),
      ort::Operator({"QuantiseRows", quantise_rows, {FLOAT, FLOAT}, {UINT8, FLOAT}}),
      ort::Operator({"MatMulW8A8", multiply_by_panels<panels::W8A8>, {FLOAT, UINT8, INT64, FLOAT}, products}),
      ort::Operator({"MatMulInt4", multiply_by_panels<panels::Int4>, {FLOAT, UINT8, INT64}, products}),
      ort::Operator({"Convolve", convolve, {FLOAT, FLOAT, FLOAT, INT64, INT64}, {FLOAT}}),
      ort::Operator({"Scan", scan, {FLOAT, FLOAT, FLOAT, INT64, INT64}, {FLOAT}}),
      ort::Operator({"ExpertMatMul", experts_in_floats, {FLOAT, INT64, FLOAT, FLOAT}, {FLOAT}}),
      ort::Operator({"ExpertMatMulW8A8", experts_in_panels, {UINT8, INT64, FLOAT, UINT8, INT64, FLOAT}, {FLOAT}}),
      ort::Operator({"ExpertMatMulNBits", experts_in_blocks, {FLOAT, INT64, FLOAT, UINT8, FLOAT, UINT8}, {FLOAT}}),
  };
  void* domain;
  ort::check(ort::call(ort::CreateCustomOpDomain, OPERATOR_DOMAIN, &domain));
  for (const auto& each : operators) ort::check(ort::call(ort::CustomOpDomain_Add, domain, &each));
  return domain;
}

}  // namespace

#define EXPORTED extern "C" __attribute__((visibility("default")))

// `parts` has the addresses of the codes, scales and zero points: of one matrix, or of each of a gated pair.
EXPORTED int64_t pack(int64_t bits, const void* parts, int64_t inputs, int64_t width, panels::Line* packed) {
  return (bits == 8 ? pack_as<panels::W8A8> : pack_as<panels::Int4>)(parts, {std::abs(width), width < 0}, inputs, packed);
}

EXPORTED void pack_expert(const int8_t* codes, const float* scales, int64_t inputs, int64_t outputs, panels::Line* packed) {
  panels::W8A8::pack_expert(codes, scales, inputs, outputs, packed);
}

EXPORTED void write_rows(int64_t words, const float* from, int64_t count, float* rows) {
  attention::write_rows(words, from, HEAD_SIZE, count, rows);
}

EXPORTED void read_rows(int64_t words, const float* rows, int64_t count, float* to) {
  attention::read_rows(words, rows, count, to);
}

// `sizes` are the rows, heads, KV heads, capacity, words and filled slots. `sinks` may be null.
EXPORTED void importance(const int64_t* sizes, const float* queries, const float* positions, float* keys,
                         const float* key_positions, float scale, float window, const float* sinks, float* means) {
  const attention::Call call{queries, nullptr, nullptr, keys, nullptr, positions, key_positions, nullptr, sizes[1],
                             sizes[2], sizes[3], sizes[4], scale, window ? window : INFINITY, false, sinks};
  attention::importance(call, {0, 0, sizes[0], sizes[5] - sizes[0], 0}, means);
}

EXPORTED ort::Status RegisterCustomOps(void* options, const ort::ApiBase* base) {
  ort::table = base->table_of_version(ort::VERSION);
  return ort::as_status([&] {
    static void* const domain = make_domain();
    ort::check(ort::call(ort::AddCustomOpDomain, options, domain));
  });
}
