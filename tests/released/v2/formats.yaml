format_version: 1
layers:
  linear: {weight_dtype: fp8}
