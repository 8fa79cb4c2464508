# smp's U-Net on a pretrained encoder, averaged over four rotations. Exact.
model:
  class_path: lit_rotinv.tasks.segmentation.Segmentation
  init_args:
    name: unet_pretrained
    lr: 0.001
    class_weights: balanced
