include: [ranking.yaml]
model: {table_rows: 1000000}
backend: {use: ddp, tensor_parallel: 2, tensor_plan: {crosses.table: rowwise}}
training: {save_dir: runs/split_table, num_train_steps: 200, checkpoint_max_to_keep: 1}
