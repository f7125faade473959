"""Find a model from a sum spectrum. Start reading at `procedure.calibrate`."""
