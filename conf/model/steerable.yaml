# Group convolutions on a harmonic basis. Exact, and close at any angle.
model:
  class_path: lit_rotinv.tasks.classification.Classification
  init_args:
    name: steerable
    optimizer: muon
    lr: 0.01
