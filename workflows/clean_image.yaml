# A large image without its hot and dead pixels, and a smaller, smoother copy to look at.
steps:
  clean:     {op: median, size: 5, threshold: 200}   # only pixels this far from their median change
  histogram: {op: histogram, input: clean}
  brightest: {op: top, input: clean, k: 20}
  smooth:    {op: smooth, input: clean, sigma: 1.5}
  overview:  {op: bin, input: smooth, y: 4, x: 4, stat: mean}
