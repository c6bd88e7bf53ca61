// RUN: npucc opt %s --pass keep-on-chip -c edge
npu.graph version = 1 {
  %a = npu.input "a" : tensor<256x256xf32>

  // Only the next kernel needs %b, so it goes to the top of the 2 MiB scratchpad.
  // CHECK: %b = npu.contract
  // CHECK-SAME: address = 1835008
  // CHECK-NEXT: "scratchpads"
  %b = npu.contract (m = 256, n = 256, k = 256), out[m, n] += %a[m, k] * %a[k, n]
      : tensor<256x256xf32>

  // An output has to reach DRAM.
  // CHECK: %c = npu.contract
  // CHECK-NOT: scratchpads
  %c = npu.contract (m = 256, n = 256, k = 256), out[m, n] += %b[m, k] * %a[k, n]
      : tensor<256x256xf32>
  npu.output "c", %c
}
