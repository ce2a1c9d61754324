# What both stages share.
include: ["preset:viz_online_sampling"]
vars:
  shards: runs/moving_digits
  map: "recipe:to_floats"
  draw_every_n: 600
loss:
  use: rectified_flow
  shift: 3
  conditions: {label: label}
  unconditional: {label: 10}
  conditioning_frames: [0, 0, 1]  # one clip in three comes with its first frame
train_data:
  images:
    use: webdataset
    shards: ${vars.shards}/images
    fields: {pixels: png, label: cls}
    decode: l8
    map: ${vars.map}
    sampler: &one_shape_a_step {use: buckets, key: pixels, by: aspect_ratio, drop_last: true}
    global_batch_size: 48
  clips:
    use: webdataset
    shards: ${vars.shards}/clips
    fields: {pixels: npy, label: cls}
    map: ${vars.map}
    sampler: *one_shape_a_step
mixer: {use: weighted, weights: {images: 3, clips: 2}}  # in steps
validation_data:
  held_out:
    use: webdataset
    shards: ${vars.shards}/held_out
    fields: {pixels: npy, label: cls}
    map: ${vars.map}
    sampler: {use: buckets, key: pixels, by: aspect_ratio}
optimizer: {use: adamw, lr: 3e-3, betas: [0.9, 0.99], weight_decay: 0}
schedule: {use: linear, warmup_steps: 50}  # with much less, the final tanh saturates and learning stalls
callbacks:
  tensorboard: {}
  samples: &previews
    every_n: ${vars.draw_every_n}
    samples: 8
    steps: 8
    guidance: [1, 3]
    conditioning_frames: 0
    fps: 4
  samples_ema: *previews
training:
  global_batch_size: 24  # of clips
  max_grad_norm: 1
  train_log_every_n: 50
  eval_every_n: ${vars.draw_every_n}
  num_eval_steps: 8
