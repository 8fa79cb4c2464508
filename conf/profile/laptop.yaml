# Real data with slim networks and short schedules, for two cores.
# Each entry is an experiment; docs/pipeline.md explains the keys.

# Dhar, Tables 3 and 4. Every training size gets the same number of steps.
nin: &nin
  models: [nin_cnn, nin_gauss, nin_schmid, nin_mixed, nin_ring]
  data: mnist
  folder: mnist
  settings: &nin_budget
    data.train_size: 1000
    data.val_size: 1000
    model.sweep_size: 0
    trainer.max_epochs: -1
    trainer.max_steps: 1860
    trainer.check_val_every_n_epoch: null
    trainer.val_check_interval: 310
  grid:
    data.train_size: [1000, 10000]
nin_seeds:
  <<: *nin
  models: [nin_cnn]
  grid: &further_seeds {seed_everything: [1, 2]}
# The Schmid NiN converges slowly under AdamW. Muon stands in for the thesis's 1,200 epochs.
schmid: &schmid
  <<: *nin
  models: [nin_schmid]
  settings: &schmid_budget
    <<: *nin_budget
    model.optimizer: muon
    model.lr: 0.03
    model.bias_lr_share: 0.02
    model.weight_decay: 0.1
    trainer.max_steps: 930
    trainer.val_check_interval: 155
  grid:
    data.train_size: [300, 1000]
    seed_everything: [0, 1, 2]
schmid_large:
  <<: *schmid
  settings: &large_budget {<<: *schmid_budget, data.train_size: 10000, model.options.dropout: 0, trainer.max_steps: 4992, trainer.val_check_interval: 624}
  grid: {}
schmid_long:
  <<: *schmid
  settings: {<<: *large_budget, model.lr: 0.015, trainer.max_steps: 12480, trainer.val_check_interval: 1248}
  grid: {}
schmid_long_dropout:
  <<: *schmid
  settings: {<<: *schmid_budget, data.train_size: 10000, model.lr: 0.02, trainer.max_steps: 15600, trainer.val_check_interval: 1560}
  grid: {}
schmid_wide:
  <<: *schmid
  settings: {<<: *large_budget, model.options.width: 0.667}
  grid: {}
# The thesis's protocol at its smallest size. Validation is every 50th epoch, not every epoch.
schmid_thesis:
  <<: *schmid
  settings:
    data.train_size: 300
    data.val_size: 1000
    model.lr: 0.001
    model.schedule: constant
    model.weight_decay: 0
    model.sweep_size: 0
    trainer.max_epochs: 1200
    trainer.check_val_every_n_epoch: 50
  grid: {}
batch_norm:
  <<: *nin
  models: [nin_schmid]
  settings: {<<: *nin_budget, model.options.batch_norm: true, model.bias_lr_share: 1}
  grid: {}
# Dhar, Table 2 (set 4 is the default above), and his future work.
sigma:
  <<: *schmid
  grid:
    model.options.sigma_set: [0, 1, 2, 3, 5]
sigma_adamw:
  <<: *nin
  models: [nin_schmid]
  grid:
    model.options.sigma_set: [0]
learned_sigma:
  <<: *schmid
  settings: {<<: *schmid_budget, model.options.learn_sigma: true}
  grid: {}
# Dhar, section 7.1.
nin_rotated:
  <<: *nin
  models: [nin_cnn, nin_gauss, nin_schmid, nin_mixed]
  data: rotated_mnist
  settings: {<<: *nin_budget, model.optimizer: muon, model.lr: 0.01, trainer.max_steps: 930, trainer.val_check_interval: 155}
  grid: {}

# Kumar, Tables I and II.
pooling: &pooling
  models: [pool_max, pool_avg, pool_mixed, pool_stochastic, pool_wavelet, sift_cnn, sift_hybrid]
  data: mnist
  folder: mnist
  settings: &pooling_budget
    data.val_size: 2000
    data.batch_size: 64
    model.sweep_size: 0
    trainer.max_epochs: 1
pooling_seeds:
  <<: *pooling
  models: [sift_cnn]
  grid: *further_seeds
pooling_fashion: &fashion
  <<: *pooling
  models: [pool_max, pool_avg, pool_mixed, sift_cnn, sift_hybrid]
  data: fashion_mnist
  folder: fashion-mnist
  settings: &fashion_budget
    <<: *pooling_budget
    model.options.layout: fashion
    model.optimizer: muon
    model.lr: 0.005
    trainer.max_epochs: 2
fashion_long:
  <<: *fashion
  models: [pool_max, sift_cnn]
  settings: {<<: *fashion_budget, trainer.max_epochs: 16, trainer.check_val_every_n_epoch: 2}
patch:
  <<: *pooling
  models: [sift_cnn]
  settings: {<<: *pooling_budget, data.train_size: 10000, trainer.max_epochs: 1, model.sweep_size: 20}
  grid:
    model.options.patch_size: [16, 20, 24, 32]
sift_invariant:
  <<: *pooling
  models: [sift_invariant]
  settings: {<<: *pooling_budget, model.sweep_size: 1000, trainer.max_epochs: 4}

# Dhar, Table 5, and our U-Nets at the same budget, on scenes shrunk to 256 pixels.
land_cover: &land_cover
  models: [unet, unet_ring]
  data: deepglobe
  folder: deepglobe
  settings: &scenes
    data.max_side: 256
    data.test_fraction: 0.25
    data.val_fraction: 0.0833
    model.sweep_size: 6
    trainer.check_val_every_n_epoch: 5
  grid:
    seed_everything: [0, 1, 2]
land_cover_augmented:
  <<: *land_cover
  models: [unet, unet_schmid]
  settings: {<<: *scenes, data.rotation: right_angles}
  grid: {}
# The effect of rotation augmentation, over paired seeds of a narrow U-Net.
augmentation:
  <<: *land_cover
  models: [unet]
  settings: &narrow {<<: *scenes, model.options.width: 8, model.sweep_size: 0}
  grid:
    seed_everything: [0, 1, 2]
    data.rotation: [none, right_angles]
narrow:
  <<: *land_cover
  models: [unet_schmid]
  settings: *narrow
land_cover_one_seed:
  <<: *land_cover
  models: [unet_schmid, unet_steerable]
  grid: {}
pretrained: &pretrained
  <<: *land_cover
  models: [unet_pretrained]
  settings: &larger_crops {<<: *scenes, data.crop_size: 96, data.batch_size: 12}
  grid: {}
pretrained_augmented:
  <<: *pretrained
  settings: {<<: *larger_crops, model.options.mode: null, data.rotation: right_angles}

fpn:
  <<: *land_cover
  models: [fpn_fast]
  settings: &fpn_scenes
    data.max_side: 256
    data.test_fraction: 0.25
    data.val_fraction: 0.0833
    model.sweep_size: 75
fpn_large:
  <<: *land_cover
  models: [fpn_accurate]
  settings: {<<: *fpn_scenes, model.sweep_size: 0, trainer.check_val_every_n_epoch: 5}

# Two more sets of scenes: Dubai's six classes, and the buildings of an orthophoto of Banepa.
dubai: &dubai
  models: [fpn_fast]
  data: mask_folder
  folder: dubai
  settings: &dubai_settings
    data.ignore: ["#9B9B9B", "#000000"]
    model.sweep_size: 0
dubai_seeds: {<<: *dubai, grid: *further_seeds}
dubai_pretrained: &dubai_pretrained
  <<: *dubai
  models: [unet_pretrained]
  settings: {<<: *dubai_settings, data.crop_size: 96, data.batch_size: 12, trainer.check_val_every_n_epoch: 5}
dubai_pretrained_seeds: {<<: *dubai_pretrained, grid: *further_seeds}
dubai_one_pass: &dubai_one_pass
  <<: *dubai
  models: [unet, unet_ring, unet_steerable]
  settings: {<<: *dubai_settings, data.crop_size: 64, data.batch_size: 16, trainer.max_epochs: 6, trainer.check_val_every_n_epoch: 6}
dubai_one_pass_seeds: {<<: *dubai_one_pass, models: [unet, unet_steerable], grid: *further_seeds}
banepa: &banepa
  models: [fpn_fast]
  data: geo
  folder: oam-banepa
  settings: &banepa_settings
    data.images: <folder>/ortho.tif
    data.labels: <folder>/buildings.geojson
    model.sweep_size: 0
banepa_seeds: {<<: *banepa, grid: *further_seeds}
banepa_pretrained: &banepa_pretrained
  <<: *banepa
  models: [unet_pretrained]
  settings: {<<: *banepa_settings, data.crop_size: 96, data.batch_size: 12, trainer.check_val_every_n_epoch: 5}
banepa_pretrained_seeds: {<<: *banepa_pretrained, grid: *further_seeds}
banepa_one_pass: &banepa_one_pass
  <<: *banepa
  models: [unet, unet_ring, unet_steerable]
  settings: {<<: *banepa_settings, data.crop_size: 64, data.batch_size: 16, trainer.max_epochs: 6, trainer.check_val_every_n_epoch: 6}
banepa_one_pass_seeds: {<<: *banepa_one_pass, models: [unet, unet_steerable], grid: *further_seeds}

# The group network, trained upright, beside what users do today: rotation augmentation.
# The plain network gets the same optimiser and at least the same time.
# With `data.shift: 0` a model can use the off-center position of MNIST's digits to find "up".
few: &few
  models: [steerable]
  data: mnist
  folder: mnist
  settings: &few_budget
    data.train_size: 1000
    data.val_size: 2000
    data.distortion: 0.8
    model.optimizer: muon
    model.lr: 0.01
    model.weight_decay: 0.5
    model.sweep_size: 1000
    trainer.max_epochs: 60
    trainer.check_val_every_n_epoch: 30
few_seeds: {<<: *few, grid: *further_seeds}
few_unshifted:
  <<: *few
  settings: {<<: *few_budget, data.shift: 0}
few_augmented: &few_augmented
  <<: *few
  models: [nin_cnn]
  settings: {<<: *few_budget, data.rotation: any_angle, model.options.batch_norm: true, model.weight_decay: 0.1, trainer.max_epochs: 330}
few_augmented_seeds: {<<: *few_augmented, grid: *further_seeds}
all:
  <<: *few
  settings: &all_budget
    data.val_size: 2000
    data.distortion: 0.3
    data.shift: 0
    data.batch_size: 64
    model.optimizer: muon
    model.lr: 0.01
    model.sweep_size: 2000
    trainer.max_epochs: 5
    trainer.check_val_every_n_epoch: 5
all_augmented:
  <<: *few
  models: [nin_cnn]
  settings: {<<: *all_budget, data.rotation: any_angle, model.options.batch_norm: true, trainer.max_epochs: 20}
rotated_plain: &rotated
  <<: *few
  models: [nin_cnn]
  data: rotated_mnist
  settings: &rotated_budget
    data.rotation: any_angle
    data.distortion: 0.3
    data.shift: 0
    data.batch_size: 64
    model.options: {batch_norm: true}
    model.optimizer: muon
    model.lr: 0.01
    model.weight_decay: 0.1
    model.sweep_size: 200
    trainer.max_epochs: 90
    trainer.check_val_every_n_epoch: 10
rotated:
  <<: *rotated
  models: [steerable]
  settings:
    <<: *rotated_budget
    # With rotation augmentation, depth is worth more than further orientations.
    model.options: {rotations: 8, fields: [16, 16, 16, 16, 16], kernels: [5, 3, 3, 3, 3], readout: 160, taper: 0, dropout: 0.2}
    model.weight_decay: 0.3
    trainer.max_epochs: 20

# A pretrained classifier on satellite patches, in a folder for each class.
patches: &patches
  models: [resnet_invariant]
  data: image_folder
  folder: eurosat
  settings: &fine_tuning {model.sweep_size: 0, trainer.max_epochs: 4, trainer.check_val_every_n_epoch: 4}
patches_seeds: {<<: *patches, grid: *further_seeds}
patches_augmented:
  <<: *patches
  settings: {<<: *fine_tuning, model.options.mode: null, data.rotation: right_angles}
