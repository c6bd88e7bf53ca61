npu.program version = 1, weights = "tile.weights.npz", cores = 1 {
  npu.func @linear_kernel_0(%in0, %in1, %in2, %in3, %out0) {
    %in1_tile = npu.alloc address = 0 : memref<3xi64>
    npu.load %in1_tile<i64>[1], %in1<i64>[1], axes = [(3, limit = 3)]
    %in0_tile = npu.alloc address = 64 : memref<3x6xf32>
    npu.load %in0_tile<f32>[6, 1], %in0<f32>[0, 1], axes = [(3, limit = 3), (6, limit = 6)],
        gather = (%in1_tile<i64>[1, 0], stride = 6, limit = 5)
    %tmp0_tile = npu.alloc address = 192 : memref<3x6xf32>
    npu.wait vector, counter = load
    npu.vector extents = [3, 6], outputs = [%tmp0_tile<f32>[6, 1]] {
      %0 = npu.read %in0_tile<f32>[6, 1] : f32
      npu.yield %0
    }
    %in2_tile = npu.alloc address = 320 : memref<4x6xf32>
    npu.load %in2_tile<f32>[6, 1], %in2<f32>[6, 1], axes = [(4, limit = 4), (6, limit = 6)]
    %tmp1_tile = npu.alloc address = 448 : memref<3x4xf32>
    npu.wait matrix, counter = load
    npu.wait matrix, counter = vector
    npu.matmul %tmp1_tile<f32>[4, 1, 0], %tmp0_tile<f32>[6, 0, 1], %in2_tile<f32>[0, 6, 1],
        extents = [3, 4, 6], roles = [m, n, k]
    %in3_tile = npu.alloc address = 512 : memref<4xf32>
    npu.load %in3_tile<f32>[1], %in3<f32>[1], axes = [(4, limit = 4)]
    %tmp2_tile = npu.alloc address = 576 : memref<3x4xf32>
    npu.wait vector, counter = load
    npu.wait vector, counter = matrix
    npu.vector extents = [3, 4], outputs = [%tmp2_tile<f32>[4, 1]] {
      %0 = npu.read %tmp1_tile<f32>[4, 1] : f32
      %1 = npu.read %in3_tile<f32>[0, 1] : f32
      %2 = npu.add %0, %1 : f32
      npu.yield %2
    }
    %tmp3_tile = npu.alloc address = 640 : memref<3xf32>
    npu.vector extents = [3, 4], outputs = [%tmp3_tile<f32>[1, 0]], combiners = [max] {
      %0 = npu.read %tmp2_tile<f32>[4, 1] : f32
      npu.yield %0
    }
    %tmp4_tile = npu.alloc address = 704 : memref<3x4xf32>
    npu.vector extents = [3, 4], outputs = [%tmp4_tile<f32>[4, 1]] {
      %0 = npu.read %tmp2_tile<f32>[4, 1] : f32
      %1 = npu.read %tmp3_tile<f32>[1, 0] : f32
      %2 = npu.sub %0, %1 : f32
      %3 = npu.exp %2 : f32
      npu.yield %3
    }
    %tmp5_tile = npu.alloc address = 576 : memref<3xf32>
    npu.vector extents = [3, 4], outputs = [%tmp5_tile<f32>[1, 0]], combiners = [add] {
      %0 = npu.read %tmp4_tile<f32>[4, 1] : f32
      npu.yield %0
    }
    %tmp6_tile = npu.alloc address = 640 : memref<3xf32>
    npu.vector extents = [3], outputs = [%tmp6_tile<f32>[1]] {
      %0 = npu.read %tmp5_tile<f32>[1] : f32
      %1 = npu.constant 1.0 : f32
      %2 = npu.div %1, %0 : f32
      npu.yield %2
    }
    %out0_tile = npu.alloc address = 768 : memref<3x4xf32>
    npu.vector extents = [3, 4], outputs = [%out0_tile<f32>[4, 1]] {
      %0 = npu.read %tmp4_tile<f32>[4, 1] : f32
      %1 = npu.read %tmp6_tile<f32>[1, 0] : f32
      %2 = npu.mul %0, %1 : f32
      npu.yield %2
    }
    npu.wait store, counter = vector
    npu.store %out0<f32>[4, 1], %out0_tile<f32>[4, 1], axes = [(3, limit = 3), (4, limit = 4)]
  }
  npu.func @mean_kernel_1(%in0, %out0) {
    %in0_tile = npu.alloc address = 0 : memref<9xf32>
    npu.load %in0_tile<f32>[1], %in0<f32>[1], axes = [(9, limit = 9)]
    %tmp0_tile = npu.alloc address = 64 : memref<f32>
    npu.wait vector, counter = load
    npu.vector extents = [3], outputs = [%tmp0_tile<f32>[0]], combiners = [add] {
      %0 = npu.read %in0_tile<f32>[4] : f32
      npu.yield %0
    }
    %out0_tile = npu.alloc address = 128 : memref<f32>
    npu.vector extents = [], outputs = [%out0_tile<f32>[]] {
      %0 = npu.read %tmp0_tile<f32>[] : f32
      %1 = npu.constant 3.0 : f32
      %2 = npu.div %0, %1 : f32
      npu.yield %2
    }
    npu.wait store, counter = vector
    npu.store %out0<f32>[], %out0_tile<f32>[], axes = []
  }
  %table.weight = npu.constant address = 0 : memref<5x6xf32>
  %linear.weight = npu.constant address = 256 : memref<4x6xf32>
  %linear.bias = npu.constant [-0.31460577, -0.14961065, 0.16044563, 0.3382539], address = 512
      : memref<4xf32>
  %ids = npu.buffer address = 768 : memref<3xi64>
  %_softmax.4 = npu.buffer address = 1024 : memref<3x4xf32>
  %mean.1 = npu.buffer address = 1280 : memref<1xf32>
  npu.input "ids", %ids
  npu.launch @linear_kernel_0, [%table.weight, %ids, %linear.weight, %linear.bias, %_softmax.4],
      layer = ("linear", operators = ["embedding", "linear", "softmax"], source = "net.py:11",
      schedule = "one tile", array_steps = [[f32, 32]], least_dram_bytes = 208)
  npu.launch @mean_kernel_1, [%_softmax.4, %mean.1], layer = ("mean", operators = ["mean"],
      source = "net.py:11", schedule = "one tile", least_dram_bytes = 4)
  npu.output "output0", %mean.1<shape = [], strides = []>
}
