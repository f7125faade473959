# A first look at any map. It needs no model and no calibration.
# A speck that the sum spectrum drowns stands out in the maximum spectrum.
steps:
  counts:       {op: reduce, stat: sum, over: channel}
  sum_spectrum: {op: reduce, stat: sum, over: pixels}
  max_spectrum: {op: reduce, stat: max, over: pixels}
  histogram:    {op: histogram, input: counts, bins: 100}
