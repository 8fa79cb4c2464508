"""The U-Nets: one architecture, and its form for segmentation-models-pytorch."""
