# Element maps in counts, and in counts for each unit of I0 and second of live time.
# Put your own model in place of model.yaml; `xrfmap info` lists the scalers that a file has.
steps:
  counts:     {op: reduce, stat: sum, over: channel}
  elements:   {op: fit, model: model.yaml}
  normalized: {op: normalize, input: elements, by: [i0, live_time]}
