# Dhar's U-Net with a Schmid encoder. Its plain decoder breaks invariance.
model:
  class_path: lit_rotinv.tasks.segmentation.Segmentation
  init_args:
    name: unet_schmid
    lr: 0.003
    class_weights: balanced
