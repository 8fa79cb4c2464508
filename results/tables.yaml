# The tables that `make results` writes between a page's `<!-- make results: NAME -->` and `<!-- end -->`.
# The first two columns hold the keys of `rows`. A run, as `<model>/<run>`, stands for all its seeds.

headlines:
  columns: [Data, Model, Score %, Changed by a right angle %, Training minutes, Seeds]
  rows:
    DeepGlobe, 300 shrunken scenes (mIoU):
      fpn_fast: fpn_fast/fpn-seed=0
      fpn_accurate: fpn_accurate/fpn_large-seed=0
    Banepa, buildings at 13 cm (mIoU):
      fpn_fast: fpn_fast/banepa
      unet_pretrained (smp): unet_pretrained/banepa_pretrained
      unet_steerable: unet_steerable/banepa_one_pass
      unet (plain): unet/banepa_one_pass
    Dubai, five classes (mIoU):
      fpn_fast: fpn_fast/dubai
      unet_pretrained (smp): unet_pretrained/dubai_pretrained
      unet_steerable: unet_steerable/dubai_one_pass
      unet (plain): unet/dubai_one_pass
    EuroSAT, 4,000 patches (accuracy):
      resnet_invariant: resnet_invariant/patches
    MNIST, 1,000 digits (accuracy):
      steerable (random shifts): steerable/few
      nin_cnn (rotation augmentation): nin_cnn/few_augmented
      nin_cnn (plain): nin_cnn/nin-train_size=1000

digits:
  columns: [Model, Trained with, Accuracy %, Right angles %, Subset at 0° %, Subset at any angle %, Seeds]
  rows:
    steerable:
      Random shifts: steerable/few
      No shifts: steerable/few_unshifted
    nin_cnn:
      Random shifts and rotations: nin_cnn/few_augmented

schmid:
  columns: [Images, Training, Validation %, Accuracy %, Paper %, Steps, Seeds]
  rows:
    "300":
      The thesis's Adam, 1,200 epochs: nin_schmid/schmid_thesis
      Muon: nin_schmid/schmid-train_size=300-seed=0
    "1,000":
      AdamW: nin_schmid/nin-train_size=1000
      Muon: nin_schmid/schmid-train_size=1000-seed=0
    "10,000":
      AdamW: nin_schmid/nin-train_size=10000
      Muon, no dropout: nin_schmid/schmid_large
      Muon, no dropout, longer: nin_schmid/schmid_long
      Muon, longer: nin_schmid/schmid_long_dropout
      Muon, no dropout, twice the width: nin_schmid/schmid_wide

sigma:
  columns: [Training, σ set, Validation %, Accuracy %, Paper %, Seeds]
  rows:
    Muon:
      "0": nin_schmid/sigma-sigma_set=0
      "1": nin_schmid/sigma-sigma_set=1
      "2": nin_schmid/sigma-sigma_set=2
      "3": nin_schmid/sigma-sigma_set=3
      "4": nin_schmid/schmid-train_size=1000-seed=0
      "5": nin_schmid/sigma-sigma_set=5
    AdamW:
      "0": nin_schmid/sigma_adamw-sigma_set=0
      "4": nin_schmid/nin-train_size=1000

nins:
  columns: [Data, Model, Accuracy %, Paper %, Right angles %, Seeds]
  rows:
    MNIST, AdamW:
      nin_cnn: nin_cnn/nin-train_size=1000
      nin_gauss: nin_gauss/nin-train_size=1000
      nin_mixed: nin_mixed/nin-train_size=1000
    Rotated MNIST, Muon:
      nin_cnn: nin_cnn/nin_rotated
      nin_gauss: nin_gauss/nin_rotated
      nin_mixed: nin_mixed/nin_rotated
      nin_schmid: nin_schmid/nin_rotated

unets:
  columns: [Model, Trained on, mIoU %, Right angles %, Changed by a right angle %, Seeds]
  rows:
    unet:
      Upright crops: unet/augmentation-seed=0-rotation=none
      Rotated crops: unet/augmentation-seed=0-rotation=right_angles
    unet_schmid:
      Upright crops: unet_schmid/narrow-seed=0

sift:
  columns: [Data, Model, Accuracy %, Paper %, Right angles %, Seeds]
  rows:
    MNIST, 1 epoch:
      sift_cnn: sift_cnn/pooling
      sift_hybrid: sift_hybrid/pooling
      pool_max: pool_max/pooling
      pool_avg: pool_avg/pooling
      pool_mixed: pool_mixed/pooling
      pool_stochastic: pool_stochastic/pooling
      pool_wavelet: pool_wavelet/pooling
    Fashion-MNIST, 2 epochs:
      sift_cnn: sift_cnn/pooling_fashion
      sift_hybrid: sift_hybrid/pooling_fashion
      pool_max: pool_max/pooling_fashion
      pool_avg: pool_avg/pooling_fashion
      pool_mixed: pool_mixed/pooling_fashion
    Fashion-MNIST, 16 epochs:
      sift_cnn: sift_cnn/fashion_long
