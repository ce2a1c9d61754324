model: "recipe:GAN"
losses:
  critic: "recipe:critic_loss"
  generator: "recipe:generator_loss"
update: alternating  # a player for each loss, which steps the group of the same name
train_data: "recipe:digits"
optimizer:
  use: adam
  lr: 1e-3
  betas: [0.5, 0.999]
  groups:
    critic: {match: "critic.*"}
    generator: {match: "generator.*"}
schedule: linear
callbacks:
  samples: {use: "recipe:ShowSamples"}
  tensorboard: {}
training:
  num_train_steps: 6000
  global_batch_size: 64
  train_log_every_n: 500
