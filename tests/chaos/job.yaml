# Every kind of state that a resume must bring back. plans.py adds the mixer, the retention and where things lie.
model: {use: "chaos_recipe:Network"}
loss: "chaos_recipe:noisy_loss"
train_data:
  plain: {use: webdataset, shards: "${vars.shards}/plain-{0..2}.tar", map: "chaos_recipe:augment", lanes: 4}
  packed: {use: webdataset, shards: "${vars.shards}/packed-{0..1}.tar.gz", map: "chaos_recipe:augment", lanes: 4}
validation_data:
  plain: {use: "chaos_recipe:Points", size: 30, seed: 1}
  packed: {use: "chaos_recipe:Points", size: 17, seed: 2, weights: ema}
optimizer: {use: adamw, lr: 3e-2}
schedule: {use: cosine, warmup_steps: 3}
callbacks:
  ema: {}
  diary: {use: "chaos_recipe:Diary"}
  probe: {use: "probe:Probe"}
inference_data: {use: "chaos_recipe:Points", size: 150, seed: 3}
predict: "chaos_recipe:predict"
output: {path: "${training.save_dir}/scores/", rows_per_part: 20}
training:
  num_train_steps: 40
  global_batch_size: 12
  max_grad_norm: 1.0
  train_log_every_n: 3
  eval_every_n: 6
  checkpoint_every_n: 4
  # Nobody competes for the lease, so a busy machine cannot lose it. A resume waits this long after a kill.
  lock_lease_in_s: 1.5
