# Your own functions, from own_function.py beside this file.
steps:
  counts: {op: reduce, stat: sum, over: channel}
  even_noise:
    op: apply
    input: counts
    function: own_function:anscombe
    dtype: float32
  edges:
    op: apply
    input: even_noise
    function: own_function:local_range
    args: {radius: 1}
    halo: 1
