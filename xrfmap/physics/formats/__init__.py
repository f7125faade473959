"""Read other programs' parameter files. Each module has `recognises` and `translate`.

Both take the file's text. `translate` returns the keys of each Model that the file may mean,
likeliest first, and the settings that change its program's fit but have no effect here.
"""
