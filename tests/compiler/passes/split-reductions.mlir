// RUN: npucc opt %s --pass split-reductions -c edge --set cores=2 --set array.rows=4 --set array.cols=4
npu.graph version = 1 {
  %a = npu.input "a" : tensor<4x4001xf32>
  %b = npu.input "b" : tensor<4001x4xf32>

  // One tile of output cannot busy two cores, so each takes half of the sum.
  // CHECK: %y.parts = npu.contract (part_of_sum = 2, m = 4, n = 4, k = 2000)
  // The term that is left over joins the first half, and a last kernel adds the halves.
  // CHECK: %y.parts.1 = npu.contract (m = 4, n = 4, k = 1)
  // CHECK: %y = npu.generic (part_of_sum = 2, m = 4, n = 4)
  %y = npu.contract (m = 4, n = 4, k = 4001), out[m, n] += %a[m, k] * %b[k, n]
      : tensor<4x4xf32>
  npu.output "y", %y
}
