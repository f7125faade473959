"""One module for each file format or facility layout: a file in, a description of its scan out."""
