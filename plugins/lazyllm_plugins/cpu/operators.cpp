// The operators of the domain "lazyllm.cpu". Each checks its shapes, since its kernel trusts them.
#include "attention.h"
#include "custom_operator.h"
#include "int8_rows.h"

namespace {

using ort::FLOAT, ort::INT64, ort::UINT8;

void require(bool holds) {
  if (!holds) throw std::invalid_argument("the inputs of a lazyllm.cpu operator do not fit each other");
}

// It appends to its inputs, the caches. `settings` is the scale, the window and whether to use integers.
void attend(ort::Context context) {
  const auto input = [&](size_t index) { return context.input<float>(index); };
  const auto queries = input(0), keys = input(1), values = input(2), key_cache = input(3), value_cache = input(4);
  const auto positions = input(5), key_positions = input(6), settings = input(7);
  const auto segments = context.input<attention::Segment>(8);
  const ort::Shape& cache = key_cache.shape;
  require(cache.size() == 4 && value_cache.shape == cache && cache[3] == HEAD_SIZE && keys.size() > 0);
  require(keys.size() == positions.size() * cache[1] * HEAD_SIZE && values.size() == keys.size());
  require(queries.size() > 0 && queries.size() % keys.size() == 0 && settings.size() == 3);
  require(segments.shape.size() == 2 && segments.shape[1] * sizeof(int64_t) == sizeof(attention::Segment));
  for (int64_t index = 0; index < segments.shape[0]; ++index) {
    const attention::Segment& each = segments.data[index];
    require(std::min({each.lane, each.first_row, each.rows - 1, each.first_slot, each.first_key_position}) >= 0);
    require(each.lane < cache[0] && each.filled() <= cache[2] && each.first_row + each.rows <= positions.size());
    require(each.first_key_position + each.filled() <= key_positions.size());
  }
  const attention::Call call{
      queries.data, keys.data, values.data, key_cache.data, value_cache.data, positions.data, key_positions.data,
      context.output<float>(0, queries.shape), queries.size() / keys.size() * cache[1], cache[1], cache[2],
      settings.data[0], settings.data[1] ? settings.data[1] : INFINITY, settings.data[2] != 0};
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
      steps[row] = int8_rows::quantise(rows.data + row * columns, smoothing.data, columns, codes + row * columns);
  });
}

void* make_domain() {
  static const ort::Operator operators[] = {
      ort::Operator({"Attend", attend, {FLOAT, FLOAT, FLOAT, FLOAT, FLOAT, FLOAT, FLOAT, FLOAT, INT64}, {FLOAT}}),
      ort::Operator({"QuantiseRows", quantise_rows, {FLOAT, FLOAT}, {UINT8, FLOAT}}),
  };
  void* domain;
  ort::check(ort::call(ort::CreateCustomOpDomain, "lazyllm.cpu", &domain));
  for (const auto& each : operators) ort::check(ort::call(ort::CustomOpDomain_Add, domain, &each));
  return domain;
}

}  // namespace

extern "C" __attribute__((visibility("default")))
ort::Status RegisterCustomOps(void* options, const ort::ApiBase* base) {
  ort::table = base->table_of_version(ort::VERSION);
  return ort::as_status([&] {
    static void* const domain = make_domain();
    ort::check(ort::call(ort::AddCustomOpDomain, options, domain));
  });
}
