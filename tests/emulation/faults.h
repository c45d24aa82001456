#pragma once

#include "arrays.h"
#include "context.h"

namespace sparseloom::testing {

/// Both devices must find the same fault, of the kind given.
template <typename Args>
void expect_fault(Fault::Kind kind, Args args) {
  Fault expected;
  args.fault = &expected;
  reference(args);

  Fault actual;
  args.fault = &actual;
  EmulatedContext context;
  run_cuda(args, context);

  const auto fields = [](const Fault& fault) {
    return std::vector<int64_t>{static_cast<int64_t>(fault.kind), fault.position, fault.value,
                                fault.other, fault.row};
  };
  EXPECT_EQ(expected.kind, kind);
  EXPECT_EQ(fields(actual), fields(expected));
  EXPECT_EQ(context.reported(), kind == Fault::Kind::None ? nullptr : &actual);
}

}  // namespace sparseloom::testing
