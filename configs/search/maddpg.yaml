# What rltrain tune searches for MADDPG.
loss.lr: {low: 1e-4, high: 3e-3, log: true}
loss.gamma: [0.95, 0.98, 0.99, 0.995]
loss.tau: {low: 0.002, high: 0.05, log: true}
loss.noise_std: {low: 0.05, high: 0.5, log: true}
trainer.batch_size: [64, 100, 256]
model.hidden_sizes: [[64, 64], [256, 256], [400, 300]]
