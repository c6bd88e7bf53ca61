// RUN: npucc opt %s --pass remove-dead-code
npu.graph version = 1 {
  // Inputs stay, used or not: they are the program's interface.
  // CHECK: %x = npu.input
  // CHECK-NEXT: %unused = npu.input
  %x = npu.input "x" : tensor<4xf32>
  %unused = npu.input "unused" : tensor<4xf32>

  // No output depends on %dead, and nothing else reads %w.
  // CHECK-NEXT: %y = npu.contract
  // CHECK-NEXT: npu.output
  %w = npu.constant 2.0 : tensor<4xf32>
  %dead = npu.contract (i = 4), out[] += %x[i] * %w[i] : tensor<f32>
  %y = npu.contract (i = 4), out[] += %x[i] * %x[i] : tensor<f32>
  npu.output "y", %y
}
