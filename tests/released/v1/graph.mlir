npu.graph version = 1, weights = "graph.weights.npz" {
  %ids = npu.input "ids" : tensor<3xi64>
  %table.weight = npu.constant : tensor<5x6xf32>
  %linear.weight = npu.constant : tensor<4x6xf32>
  %linear.bias = npu.constant [-0.31460577, -0.14961065, 0.16044563, 0.3382539] : tensor<4xf32>
  // linear
  %_softmax.4 = npu.kernel
      schedule = (engines = [vector, array, vector, vector, vector, vector, vector, vector],
      depth = 1) {
    %embedding = npu.generic (i0 = 3, i1 = 6), out[i0, i1] : tensor<3x6xf32> {
      %0 = npu.read
          %table.weight<shape = [6], strides = [1]>[i1, lookup = (%ids<shape = [3, 6], strides = [1, 0]>[i0, i1], stride = 6, limit = 5)]
          : f32
      npu.yield %0
    } loc("table"("embedding"("net.py":11:0)))
    %linear = npu.contract (i0 = 3, n = 4, i1 = 6), out[i0, n] += %embedding[i0, i1]
        * %linear.weight<1, 0>[i1, n] : tensor<3x4xf32> loc("linear"("linear"("net.py":11:0)))
    %linear.1 = npu.generic (i0 = 3, n = 4), out[i0, n] : tensor<3x4xf32> {
      %0 = npu.read %linear[i0, n] : f32
      %1 = npu.read %linear.bias[n] : f32
      %2 = npu.add %0, %1 : f32
      npu.yield %2
    } loc("linear"("linear"("net.py":11:0)))
    %_softmax = npu.generic (i0 = 3, n = 4), out[i0, 0], combiner = max : tensor<3x1xf32> {
      %0 = npu.read %linear.1[i0, n] : f32
      npu.yield %0
    } loc(""("softmax"("net.py":11:0)))
    %_softmax.1 = npu.generic (i0 = 3, n = 4), out[i0, n] : tensor<3x4xf32> {
      %0 = npu.read %linear.1[i0, n] : f32
      %1 = npu.read %_softmax[i0, 0] : f32
      %2 = npu.sub %0, %1 : f32
      %3 = npu.exp %2 : f32
      npu.yield %3
    } loc(""("softmax"("net.py":11:0)))
    %_softmax.2 = npu.generic (i0 = 3, n = 4), out[i0, 0], combiner = add : tensor<3x1xf32> {
      %0 = npu.read %_softmax.1[i0, n] : f32
      npu.yield %0
    } loc(""("softmax"("net.py":11:0)))
    %_softmax.3 = npu.generic (i0 = 3), out[i0, 0] : tensor<3x1xf32> {
      %0 = npu.read %_softmax.2[i0, 0] : f32
      %1 = npu.constant 1.0 : f32
      %2 = npu.div %1, %0 : f32
      npu.yield %2
    } loc(""("softmax"("net.py":11:0)))
    %_softmax.4 = npu.generic (i0 = 3, n = 4), out[i0, n] : tensor<3x4xf32> {
      %0 = npu.read %_softmax.1[i0, n] : f32
      %1 = npu.read %_softmax.3[i0, 0] : f32
      %2 = npu.mul %0, %1 : f32
      npu.yield %2
    } loc(""("softmax"("net.py":11:0)))
  }
  %mean.1 = npu.kernel schedule = (engines = [vector, vector], depth = 1) {
    %mean = npu.generic (i0 = 3), out[0], combiner = add : tensor<1xf32> {
      %0 = npu.read %_softmax.4<shape = [3], strides = [4]>[i0] : f32
      npu.yield %0
    } loc(""("mean"("net.py":11:0)))
    %mean.1 = npu.generic (), out[0] : tensor<1xf32> {
      %0 = npu.read %mean[0] : f32
      %1 = npu.constant 3.0 : f32
      %2 = npu.div %0, %1 : f32
      npu.yield %2
    } loc(""("mean"("net.py":11:0)))
  }
  npu.output "output0", %mean.1<shape = [], strides = []>
}
