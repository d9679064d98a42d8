# What rltrain tune searches for behaviour cloning.
loss.lr: {low: 1e-4, high: 3e-3, log: true}
trainer.batch_size: [64, 256]
model.hidden_sizes: [[64, 64], [256, 256], [256, 256, 256]]
model.layer_norm: [false, true]
