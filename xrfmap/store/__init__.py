"""The result store: its record, arrays, checkpoint and ownership."""
