vars:
  folder: data/unbalanced_digits
model: {use: "model:convnet", classes: 10}
loss: cross_entropy
train_data:
  use: image_folder
  path: ${vars.folder}/train
  mode: L
  sampler: balanced
validation_data:
  val: {use: image_folder, path: "${vars.folder}/val", mode: L}
optimizer: {use: adamw, lr: 1e-2}
schedule: {use: cosine, warmup_steps: 10}
training:
  num_epochs: 8
  global_batch_size: 50
  eval_every_n_epochs: 1
