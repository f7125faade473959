"""Read boxes of stored arrays of any rank. Nothing here knows of maps."""
