"""Labelled images, held in memory, for classification."""
