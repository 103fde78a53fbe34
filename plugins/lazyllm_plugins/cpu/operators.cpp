// The operators of OPERATOR_DOMAIN, which the compiler is given. Each checks its shapes, since its kernel trusts them.
#include "attention_operators.h"
#include "expert_operators.h"
#include "matmul_operators.h"
#include "recurrent_operators.h"

namespace {

using ort::FLOAT, ort::INT64, ort::UINT8;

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

EXPORTED ort::Status RegisterCustomOps(void* options, const ort::ApiBase* base) {
  ort::table = base->table_of_version(ort::VERSION);
  return ort::as_status([&] {
    static void* const domain = make_domain();
    ort::check(ort::call(ort::AddCustomOpDomain, options, domain));
  });
}
