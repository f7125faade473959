"""What the engine reads: a scan's spectra and scalers, one window of the map at a time."""
