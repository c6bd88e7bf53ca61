// RUN: npucc opt %s --pass fuse
npu.graph version = 1 {
  %a = npu.input "a" : tensor<64x32xf32>
  %b = npu.input "b" : tensor<32x48xf32>

  // The product stays on chip: only %y is a result of the kernel.
  // CHECK: %y = npu.kernel {
  // CHECK-NEXT: %product = npu.contract (m = 64, n = 48, k = 32)
  %product = npu.contract (m = 64, n = 48, k = 32), out[m, n] += %a[m, k] * %b[k, n]
      : tensor<64x48xf32>

  // The two pointwise ops become one stage, and take the product's names for their loops.
  // CHECK: %y = npu.generic (m = 64, n = 48), out[m, n]
  // CHECK-NEXT: %0 = npu.read %product[m, n]
  // CHECK-NEXT: %1 = npu.neg %0
  // CHECK-NEXT: %2 = npu.abs %1
  %negated = npu.generic (i = 64, j = 48), out[i, j] : tensor<64x48xf32> {
    %0 = npu.read %product[i, j] : f32
    %1 = npu.neg %0 : f32
    npu.yield %1
  }
  %y = npu.generic (i = 64, j = 48), out[i, j] : tensor<64x48xf32> {
    %0 = npu.read %negated[i, j] : f32
    %1 = npu.abs %0 : f32
    npu.yield %1
  }

  // A window needs its neighbours, which a tile of %y lacks, so it stays outside.
  // CHECK: npu.yield
  // CHECK-NEXT: }
  // CHECK-NEXT: }
  // CHECK-NEXT: %pooled = npu.generic
  %pooled = npu.generic (i = 64, j = 48, r = 3), out[i, j], combiner = max : tensor<64x48xf32> {
    %0 = npu.read %y[i + r - 1, j, fill = -inf] : f32
    npu.yield %0
  }
  npu.output "pooled", %pooled
}
