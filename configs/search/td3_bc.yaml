# What rltrain tune searches for TD3+BC.
loss.lr: {low: 1e-4, high: 3e-3, log: true}
loss.gamma: [0.95, 0.98, 0.99, 0.995]
loss.alpha: {low: 0.5, high: 50.0, log: true}
loss.target_noise_std: {low: 0.05, high: 0.3}
model.hidden_sizes: [[64, 64], [256, 256]]
