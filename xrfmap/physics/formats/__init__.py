"""Other programs' parameter files. Each module has `recognises(text)` and `translate(text)`.

`translate` returns the keys of a Model, and the settings of the file that have no effect here.
"""
