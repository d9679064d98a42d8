# What rltrain tune searches for CQL.
loss.lr: {low: 1e-4, high: 3e-3, log: true}
loss.gamma: [0.95, 0.98, 0.99, 0.995]
loss.alpha: {low: 0.1, high: 10.0, log: true}
loss.tau: {low: 0.002, high: 0.05, log: true}
trainer.batch_size: [32, 64, 256]
model.hidden_sizes: [[64, 64], [256, 256]]
