# What rltrain tune searches for VDN.
loss.lr: {low: 1e-4, high: 3e-3, log: true}
loss.gamma: [0.95, 0.98, 0.99, 0.995]
loss.tau: {low: 0.002, high: 0.05, log: true}
loss.final_epsilon: {low: 0.01, high: 0.2, log: true}
loss.epsilon_anneal_frames: {low: 5_000, high: 250_000, log: true}
trainer.updates_per_frame: [0.25, 0.5, 1]
trainer.batch_size: [32, 64, 128]
model.hidden_sizes: [[64, 64], [256, 256]]
