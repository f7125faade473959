"""Stored arrays of any rank, which know nothing of maps."""
