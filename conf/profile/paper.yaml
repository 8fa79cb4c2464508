# The papers' full protocols with five seeds, for GPUs.
# Each entry is an experiment; docs/pipeline.md explains the keys.

# Dhar, Tables 3 and 4: Adam with its default settings for 1,200 epochs, at Lin's widths.
nin: &nin
  models: [nin_cnn, nin_gauss, nin_schmid, nin_mixed, nin_ring]
  data: mnist
  folder: mnist
  settings: &thesis
    data.train_size: 1000
    data.val_size: 10000
    model.options.width: 1.0
    model.lr: 0.001
    model.schedule: constant
    model.weight_decay: 0
    model.label_smoothing: 0
    model.sweep_size: 10000
    trainer.max_epochs: 1200
  grid:
    data.train_size: [300, 500, 1000, 2000, 5000, 10000, 20000, 50000]
    seed_everything: &seeds [0, 1, 2, 3, 4]
batch_norm: &schmid
  <<: *nin
  models: [nin_schmid]
  settings: {<<: *thesis, model.options.batch_norm: true, model.bias_lr_share: 1}
  grid: &each_seed {seed_everything: *seeds}
# Dhar, Table 2 (set 4 is the default above), and his future work.
sigma:
  <<: *schmid
  settings: *thesis
  grid:
    model.options.sigma_set: [0, 1, 2, 3, 5]
    seed_everything: *seeds
learned_sigma:
  <<: *schmid
  settings: {<<: *thesis, model.options.learn_sigma: true}
# Dhar, section 7.1.
nin_rotated:
  <<: *nin
  data: rotated_mnist
  folder: rotated-mnist
  settings: {<<: *thesis, data.val_size: 2000, data.source: original}
  grid:
    data.train_size: [300, 500, 1000, 2000, 5000, 10000]
    seed_everything: *seeds

# Dhar, Table 5: Adam at 0.005 for 350 epochs of 600 samples. He gives no crop size or width.
land_cover: &land_cover
  models: [unet, unet_schmid, unet_ring]
  data: deepglobe
  folder: deepglobe
  settings: &scenes
    data.crop_size: 512
    data.batch_size: 8
    data.epoch_steps: 75
    data.num_workers: 4
    model.options.width: 32
    model.lr: 0.005
    model.schedule: constant
    model.weight_decay: 0
    model.class_weights: null
    model.dice: 0
    trainer.max_epochs: 350
    trainer.check_val_every_n_epoch: 1
  grid: *each_seed
land_cover_augmented:
  <<: *land_cover
  models: [unet, unet_schmid]
  settings: {<<: *scenes, data.rotation: right_angles}

# Kumar, Tables I and II. The paper gives no schedule.
pooling: &pooling
  models: [pool_max, pool_avg, pool_mixed, pool_stochastic, pool_wavelet, sift_cnn, sift_hybrid, sift_invariant]
  data: mnist
  folder: mnist
  settings: &kumar
    data.batch_size: 64
    model.sweep_size: 10000
    trainer.max_epochs: 50
  grid: *each_seed
pooling_fashion: &fashion
  <<: *pooling
  models: [pool_max, pool_avg, pool_mixed, pool_stochastic, pool_wavelet, sift_cnn, sift_hybrid]
  data: fashion_mnist
  folder: fashion-mnist
  settings: {<<: *kumar, model.options.layout: fashion}
patch:
  <<: *pooling
  models: [sift_cnn]
  grid: &patch_sizes
    model.options.patch_size: [16, 20, 24, 32]
    seed_everything: *seeds
patch_fashion:
  <<: *fashion
  models: [sift_cnn]
  grid: *patch_sizes

# Our models, each beside a plain network with rotation augmentation.
upright: &upright
  models: [steerable]
  data: mnist
  folder: mnist
  settings: &distorted
    data.distortion: 0.5
    data.shift: 0
    model.sweep_size: 10000
    trainer.max_epochs: 100
  grid:
    data.train_size: [1000, 55000]
    seed_everything: *seeds
augmented:
  <<: *upright
  models: [nin_cnn]
  settings: {<<: *distorted, data.rotation: any_angle, model.options.batch_norm: true, model.options.width: 1.0, model.optimizer: muon, model.lr: 0.01}
rotated:
  models: [steerable, resnet_invariant, nin_cnn]
  data: rotated_mnist
  folder: rotated-mnist
  settings: {<<: *distorted, data.rotation: any_angle, data.source: original}
  grid: *each_seed
full_size: # The widths and kernels of E2CNN's record.
  models: [steerable]
  data: rotated_mnist
  folder: rotated-mnist
  settings:
    <<: *distorted
    data.rotation: any_angle
    data.source: original
    model.options.rotations: 16
    model.options.fields: [24, 32, 36, 36, 64, 96]
    model.options.kernels: [9, 7, 7, 7, 7, 5]
    model.options.pool_after: [1, 3]
    model.options.readout: 0
    model.options.taper: 0
  grid: *each_seed
our_unets: &our_unets
  <<: *land_cover
  models: [unet_steerable, unet_pretrained]
  settings: &long {data.crop_size: 512, data.num_workers: 4, trainer.max_epochs: 250}
pretrained_augmented:
  <<: *our_unets
  models: [unet_pretrained]
  settings: {<<: *long, model.options.mode: null, data.rotation: right_angles}
