# Weights & Biases (needs the wandb extra).
wandb:
  _target_: rltrain.loggers.WandbLogger
  project: ${oc.env:WANDB_PROJECT,rltrain} # (YAML only)
  entity: null
  group: null
  tags: []
  mode: null # online or offline; null: as WANDB_MODE says
