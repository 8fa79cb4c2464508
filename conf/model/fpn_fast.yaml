# A small pretrained encoder and a light decoder, averaged over four rotations. Exact.
model:
  class_path: lit_rotinv.tasks.segmentation.Segmentation
  init_args:
    name: fpn_fast
    lr: 0.002
    encoder_lr_share: 0.15
    freeze_norm: true
    consistency: 2
    class_weights: balanced
    max_tile_size: 512
data:
  init_args:
    crop_size: 96
    batch_size: 8
    rotation: any_angle
    zoom: 1.25
    augmentation: [HorizontalFlip]
