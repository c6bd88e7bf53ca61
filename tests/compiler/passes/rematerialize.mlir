// RUN: npucc opt %s --pass rematerialize --pass remove-dead-code
npu.graph version = 1 {
  %x = npu.input "x" : tensor<8x16xi64>

  // A range reads nothing, so it is cheaper to compute again than to store.
  // CHECK-NOT: %range
  %range = npu.generic (j = 16), out[j] : tensor<16xi64> {
    %0 = npu.position j : i64
    npu.yield %0
  }

  // CHECK: %y = npu.generic
  // CHECK-NEXT: npu.position j
  // CHECK-NEXT: npu.read %x
  // CHECK-NEXT: npu.add
  %y = npu.generic (a = 8, b = 16), out[a, b] : tensor<8x16xi64> {
    %0 = npu.read %x[a, b] : i64
    %1 = npu.read %range[b] : i64
    %2 = npu.add %0, %1 : i64
    npu.yield %2
  }
  npu.output "y", %y
}
