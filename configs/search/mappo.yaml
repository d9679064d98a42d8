# What rltrain tune searches for MAPPO.
loss.lr: {low: 3e-5, high: 1e-2, log: true}
loss.gamma: [0.9, 0.95, 0.98, 0.99, 0.995]
loss.gae_lambda: {low: 0.8, high: 1.0}
loss.clip: {low: 0.1, high: 0.4}
loss.entropy_coef: [0.0, 0.001, 0.01]
collector.frames_per_batch: [512, 1024, 2048, 4096]
trainer.batch_size: [64, 128, 256]
trainer.epochs: {low: 3, high: 20, log: true}
