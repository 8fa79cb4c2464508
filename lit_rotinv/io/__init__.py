"""Windowed raster reads, vector reads and atomic writes."""
