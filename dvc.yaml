# `python -m` runs the code in the working directory, which under `dvc exp run --temp` is a copy.
stages:
  # Digests of each model's settings, code and data. A comment or a figure changes none of them.
  plans:
    cmd: python -m lit_rotinv sweep --params params.yaml --plans plans
    params: [profile, data_dir, devices, num_nodes]
    deps:
      - conf
      - data_modules
      - lit_rotinv
      - ${data_dir}
    outs:
      # This disables DVC's run cache, which does not see the data from a temporary copy.
      - plans:
          persist: true
  # One stage for each model, which trains the runs that the profile lists for it (perhaps none).
  nin: &train
    matrix:
      model: [nin_cnn, nin_gauss, nin_schmid, nin_mixed, nin_ring]
    cmd: python -m lit_rotinv sweep --params params.yaml --model ${item.model} --prune
    deps:
      - plans/${item.model}.json
    outs:
      # Kept so that a stopped run resumes; fit starts afresh if settings, data or code differ.
      - runs/${profile}/${item.model}:
          persist: true
  kumar:
    <<: *train
    matrix:
      model: [pool_max, pool_avg, pool_mixed, pool_stochastic, pool_wavelet, sift_cnn, sift_hybrid, sift_invariant]
  steerable:
    <<: *train
    matrix:
      model: [steerable]
  unet:
    <<: *train
    matrix:
      model: [unet, unet_schmid, unet_ring, unet_steerable]
  pretrained_classifier:
    <<: *train
    matrix:
      model: [resnet_invariant]
  pretrained_unet:
    <<: *train
    matrix:
      model: [unet_pretrained]
  fpn:
    <<: *train
    matrix:
      model: [fpn_fast, fpn_accurate]
  report:
    cmd: python -m lit_rotinv report runs/${profile} --out reports/${profile}
    deps:
      - lit_rotinv
      - runs/${profile}
    outs:
      - reports/${profile}
metrics:
  - reports/${profile}/metrics.json
plots:
  - reports/${profile}/by_angle.csv:
      template: scatter
      x: angle
      y: score
