"""Where stored pixels lie on the map: rasters, snakes, missing pixels and motor positions."""
