# What rltrain tune searches for ReBRAC.
loss.lr: {low: 1e-4, high: 3e-3, log: true}
loss.gamma: [0.95, 0.98, 0.99, 0.995]
loss.actor_bc_coef: {low: 1e-3, high: 1.0, log: true}
loss.critic_bc_coef: {low: 1e-3, high: 1.0, log: true}
trainer.batch_size: [256, 1024]
model.hidden_sizes: [[256, 256], [256, 256, 256]]
