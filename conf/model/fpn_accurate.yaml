# A strong pretrained encoder and a light decoder, averaged over four rotations. Exact.
model:
  class_path: lit_rotinv.tasks.segmentation.Segmentation
  init_args:
    name: fpn_accurate
    lr: 0.0002
    class_weights: balanced
    max_tile_size: 512
data:
  init_args:
    crop_size: 96
    batch_size: 12
    augmentation: [HorizontalFlip]
