# Embedded digits and synthetic scenes: offline, and a few minutes on two cores.
# Each entry is an experiment; docs/pipeline.md explains the keys.

digits: &digits
  models: [nin_cnn, nin_gauss, nin_schmid, nin_mixed, nin_ring, sift_invariant]
  data: digits
  settings:
    model.sweep_size: 50
    trainer.max_epochs: 4
    trainer.check_val_every_n_epoch: 2
group_network:
  <<: *digits
  models: [steerable]
  settings:
    model.sweep_size: 50
    trainer.max_epochs: 2
scenes:
  models: [unet, unet_schmid, unet_ring]
  data: synthetic_scenes
  settings:
    trainer.max_epochs: 4
    trainer.check_val_every_n_epoch: 2
