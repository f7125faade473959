"""One module a file format: how to tell it by content, and the scan that it holds."""
