npu.graph version = 1 {
  %x = npu.input "x \"quoted\"\0A×", out<1, 0> : tensor<6x4xbf16>
  %ids = npu.input "ids" : tensor<3xi64>
  %w = npu.constant : tensor<4x32xbf16>
  %odd = npu.constant [nan, -inf, -0.0, 1e-05, (bits = -1)] : tensor<5xf32>
  %flags = npu.constant true : tensor<100xi1>
  %least = npu.constant -9223372036854775808 : tensor<i64>
  // block.0
  %0, %w.copy = npu.kernel schedule = (tiles = (n = 8), nests = [([n], cores = 2)],
      engines = [array_swapped], depth = 3, retained = [0], packed = [1], sliding = [0],
      skips_masked = true) {
    %0 = npu.contract (m = 6, n = 32, k = 4), out[m, n] += %x[m - 1, k, fill = 1.5] * %w[k, n],
        address = 64 : tensor<6x32xf32, "scratchpads"> loc("block.0"("linear"("model.py":7:0)))
    %w.copy = npu.prefetch %w, address = 128 : tensor<4x32xbf16, "shared">
  }
  %y = npu.generic (i = 3), out[i],
      inputs = [%odd[i], %0<offset = 2, shape = [], strides = []>[lookup = (%ids[i], stride = 32, limit = 6)]],
      indices = [i, -2 * i + 7] : tensor<3xf32> {
    %_0 = npu.input 1 : f32
    %_1 = npu.index 1 : i64
    %_2 = npu.cast %_1 : f32
    %_3 = npu.add %_0, %_2 : f32
    npu.yield %_3
  }
  npu.output "y", %y
}
