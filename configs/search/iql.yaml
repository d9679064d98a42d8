# What rltrain tune searches for IQL.
loss.lr: {low: 1e-4, high: 3e-3, log: true}
loss.gamma: [0.95, 0.98, 0.99, 0.995]
loss.expectile: {low: 0.6, high: 0.95}
loss.beta: {low: 0.3, high: 30.0, log: true}
loss.lr_schedule: [constant, cosine]
model.hidden_sizes: [[64, 64], [256, 256]]
