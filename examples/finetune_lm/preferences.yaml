# The second stage. The reference is the exported first stage: this model with its new adapter off.
model: {use: hf_causal_lm, name: tuned, lora: {r: 16, lora_alpha: 32}}
loss: {use: hf_dpo, beta: 0.1}

train_data: {use: hf_preferences, dataset: {use: "recipe:preferences"}, tokenizer: "${model.name}"}
validation_data:
  pairs: {use: hf_preferences, dataset: {use: "recipe:preferences", held_out: true}, tokenizer: "${model.name}"}
  written:
    evaluate:
      use: "drawbar_hf:Completions"
      dataset: {use: "recipe:continuations", held_out: true}
      generation: {max_new_tokens: 32}
      metrics: {repeated_words: {use: "recipe:repeated_words"}}

optimizer: {use: adamw, lr: 1e-4, weight_decay: 0}

training:
  num_train_steps: 20
  global_batch_size: 4
  eval_batch_size: 16
  max_grad_norm: 1.0
  train_log_every_n: 5
  eval_every_n: 10
  keep_best: {metric: eval/written/repeated_words}
