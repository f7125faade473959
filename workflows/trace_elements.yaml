# Elements that are too weak to see in one pixel. Put your own model in place of model.yaml.
# The weighted fit is signed, so its noise averages out; a non-negative fit would turn it into counts.
steps:
  elements:     {op: fit, model: model.yaml, method: weighted}
  # Summing 4 x 4 pixels gives four times the signal to noise, and carries sigma along.
  binned:       {op: bin, input: elements, y: 4, x: 4}
  means:        {op: reduce, stat: mean, over: pixels, input: elements}
  hot_spots:    {op: top, input: elements, k: 5}
  # A peak here that the model lacks is an element in a few pixels only.
  max_spectrum: {op: reduce, stat: max, over: pixels}
