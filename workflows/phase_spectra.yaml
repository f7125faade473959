# The mean spectrum of the iron-rich phase, and of everything else.
# If the file holds no energy calibration, add  calibration: model.yaml  to the first step.
steps:
  windows:       {op: roi, kev: {Fe: [6.2, 6.6]}, net: true, edge: 3}
  denoised:      {op: median, input: windows, size: 3}
  iron_rich:     {op: threshold, input: denoised, component: Fe, value: otsu}
  iron_poor:     {op: threshold, input: denoised, component: Fe, value: otsu, keep: below}
  rich_spectrum: {op: reduce, stat: mean, over: pixels, mask: iron_rich}
  poor_spectrum: {op: reduce, stat: mean, over: pixels, mask: iron_poor}
