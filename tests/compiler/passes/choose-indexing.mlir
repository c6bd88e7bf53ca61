// RUN: npucc opt %s --pass choose-indexing
npu.graph version = 1 {
  %small = npu.input "small" : tensor<2x64xf32>
  %large = npu.input "large" : tensor<8192x64xf32>
  %few = npu.input "few" : tensor<4096xi64>
  %many = npu.input "many" : tensor<4096xi64>

  // Two rows lie in one DRAM channel, so the array picks them sooner than the DMA.
  // CHECK: npu.contract
  // CHECK: is_one_hot = true
  %a = npu.generic (i = 4096, j = 64), out[i, j] : tensor<4096x64xf32> {
    %0 = npu.read %small<shape = [64], strides = [1]>[j, lookup = (%few[i], stride = 64, limit = 2)] : f32
    npu.yield %0
  }

  // CHECK: %b = npu.generic
  // CHECK: limit = 8192
  %b = npu.generic (i = 4096, j = 64), out[i, j] : tensor<4096x64xf32> {
    %0 = npu.read %large<shape = [64], strides = [1]>[j, lookup = (%many[i], stride = 64, limit = 8192)] : f32
    npu.yield %0
  }
  npu.output "a", %a
  npu.output "b", %b
}
