"""From a sum spectrum to a model: `procedure.calibrate` is the way in."""
