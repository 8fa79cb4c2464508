"""Preprocessing, the tiler, map writers and export. Nothing here imports Lightning."""
