"""X-ray physics: models of a spectrum, the files that hold them, and their calibration."""
