// RUN: npucc opt %s --pass fold-constants
npu.graph version = 1 {
  %x = npu.input "x" : tensor<4xf32>
  %variance = npu.constant [1.0, 4.0, 16.0, 64.0] : tensor<4xf32>

  // What depends on constants alone becomes a constant.
  // CHECK: %scale = npu.constant [1.0, 0.5, 0.25, 0.125]
  // CHECK-NOT: npu.rsqrt
  %scale = npu.generic (c = 4), out[c] : tensor<4xf32> {
    %0 = npu.read %variance[c] : f32
    %1 = npu.rsqrt %0 : f32
    npu.yield %1
  }

  // A broadcast would make the weights larger, so it stays.
  // CHECK: %wide = npu.generic
  %wide = npu.generic (r = 8, c = 4), out[r, c] : tensor<8x4xf32> {
    %0 = npu.read %scale[c] : f32
    npu.yield %0
  }

  // CHECK: %y = npu.contract
  %y = npu.contract (r = 8, c = 4), out[r] += %wide[r, c] * %x[c] : tensor<8xf32>
  npu.output "y", %y
}
