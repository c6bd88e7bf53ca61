// RUN: npucc opt %s --pass whole-tensors -c edge --set xla.tensor_share=0.25
npu.graph version = 1 {
  %a = npu.input "a" : tensor<256x256xf32>
  %b = npu.input "b" : tensor<256x1024xf32>

  // Tensors may take 512 KiB of the scratchpad, so %a is loaded whole and %b is not.
  // CHECK: %a.on_chip0 = npu.generic
  // CHECK: "scratchpads"
  // CHECK: %c = npu.contract
  // CHECK: %a.on_chip0[m, k] * %b[k, n]
  %c = npu.contract (m = 256, n = 1024, k = 256), out[m, n] += %a[m, k] * %b[k, n]
      : tensor<256x1024xf32>
  npu.output "c", %c
}
