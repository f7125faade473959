"""Other programs' parameter files. Each module has `recognises(text)` and `translate(text)`.

`translate` returns the keys of each Model that the file may mean, likeliest first, and the settings
of the file that change its program's fit but have no effect here.
"""
