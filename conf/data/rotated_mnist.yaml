# Rotated MNIST: the original, or a generated set if the directory holds plain MNIST.
data:
  class_path: data_modules.images.rotated_mnist.RotatedMNIST
  init_args:
    root: data/rotated-mnist
trainer:
  max_epochs: 20
min_train_steps: 1800
