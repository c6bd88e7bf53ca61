// RUN: npucc opt %s --pass bufferize
npu.graph version = 1 {
  %table = npu.input "table" : tensor<8x4xf32>
  %rows = npu.input "rows" : tensor<3xi64>
  %update = npu.input "update" : tensor<3x4xf32>

  // An op with an init writes into that value's buffer. An input must survive, so it is copied.
  // CHECK: %once.init = npu.generic
  // CHECK-NEXT: npu.read %table
  // CHECK: init = %once.init
  %once = npu.generic (i = 3, j = 4),
      out<shape = [4], strides = [1]>[j, lookup = (%rows[i], stride = 4, limit = 8)],
      combiner = add, init = %table : tensor<8x4xf32> {
    %0 = npu.read %update[i, j] : f32
    npu.yield %0
  }

  // Nothing else needs %once, so this update is done in place.
  // CHECK-NOT: %twice.init
  // CHECK: init = %once :
  %twice = npu.generic (j = 4), out[0, j], init = %once : tensor<8x4xf32> {
    %0 = npu.constant 1.0 : f32
    npu.yield %0
  }
  npu.output "twice", %twice
}
