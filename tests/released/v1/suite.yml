format_version: 1
echo:
  cmd: python3 -c "print('cycles', {size})"
  parameters:
    size: 8,16
  data:
    cycles: {regexp: 'cycles (\d+)'}
