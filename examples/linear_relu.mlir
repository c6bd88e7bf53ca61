// y = relu(a · b + 0.5), written by hand: `npucc run examples/linear_relu.mlir`.
npu.graph version = 1 {
  %a = npu.input "a" : tensor<96x256xf32>
  %b = npu.input "b" : tensor<256x64xf32>
  %y = npu.kernel schedule = (tiles = (m = 32, k = 128), nests = [([m]), ([k])],
      engines = [array, vector]) {
    %product = npu.contract (m = 96, n = 64, k = 256), out[m, n] += %a[m, k] * %b[k, n]
        : tensor<96x64xf32> loc("linear")
    %y = npu.generic (m = 96, n = 64), out[m, n] : tensor<96x64xf32> {
      %0 = npu.read %product[m, n] : f32
      %1 = npu.constant 0.5 : f32
      %2 = npu.add %0, %1 : f32
      %3 = npu.constant 0.0 : f32
      %4 = npu.max %2, %3 : f32
      npu.yield %4
    }
  }
  npu.output "y", %y
}
