# Later entries win. A loss brings its own defaults for the groups before it, and an experiment comes last.
# Where Python has a default too, scripts/write_defaults.py copies it to here, except into a line marked (YAML only).
defaults:
  - _self_
  - env: gymnasium
  - transforms: none
  - model: mlp
  - memory: none
  - dataset: none
  - replay_buffer: uniform
  - collector: sync
  - logger: tensorboard
  - optimizer: adam
  - loss: ppo
  - override hydra/job_logging: none
  - override hydra/hydra_logging: default

name: ${default_name:${hydra:runtime.choices},${env.id}}
seed: 0
device: auto # auto, cpu, cuda, cuda:N or mps
runtime: auto # auto, eager, native, compile or cudagraph
precision: float32 # or bfloat16
threads: auto # or a count
rank_timeout: 1800 # under torchrun: seconds that a rank waits for the others

trainer:
  total_frames: 1_000_000 # (YAML only)
  total_updates: null # the budget on a dataset alone, where intervals count updates too; null: total_frames
  target_return: null # stop once an evaluation scores this, by recorder.metric
  patience: null # stop after this many evaluations in a row that are no improvement
  min_improvement: 0 # by how much a score must beat the best to be one
  max_time: null # stop after this long, such as 90s, 30m or 2h
  init_from: null # start from the weights of this run
  init_checkpoint: last # or best
  batch_size: 256
  average_last: 0 # the final policy is the mean of the actor's weights over this share of the run, such as 0.05
  log_interval: 1000
  checkpoint_interval: auto # auto: by the clock; 0: only at the end and on a signal
  keep_checkpoints: 3
  progress: true
  profile: false # say where the time went
  hooks: null # your own: {name: {_target_: file.py:Class, ...}}

recorder:
  interval: 10_000 # 0: only at the end
  episodes: 10 # 0: no evaluation
  max_steps: 30_000
  video: false # film the first episode of each evaluation
  env: null # evaluate on another env: what differs from env, such as {kwargs: {prices: test.csv}}
  metric: eval/return_mean # the logged tag that scores an evaluation: for the best checkpoint, stopping and tuning
  goal: max # or min
  stochastic: false # draw actions as training does

agents: # for an env with several
  groups: null # who shares a policy: {name: [agent, ...]}; null: those with the same spaces and name stem
  share: true # false: each agent has a policy of its own
  index: true # a shared policy is told which agent it acts for
  state: false # record the env's state(), for a central critic
  self_play: auto # true, false, or auto: where two like players take turns
  pool_size: 20 # self-play: the earlier policies that are kept as opponents
  snapshot_interval: 10_000 # frames between them
  latest_share: 0.5 # of the episodes, in which the trained policy has both seats

hydra:
  run:
    dir: outputs/${name}/${now:%Y-%m-%d_%H-%M-%S}-${unique:}
  sweep:
    dir: outputs/sweeps/${now:%Y-%m-%d_%H-%M-%S}-${unique:}
  output_subdir: null # config.yaml takes its place
  job:
    name: rltrain
  help:
    template: |
      rltrain trains reinforcement learning agents.

        rltrain +experiment=ppo_pendulum                            a shipped recipe
        rltrain loss=sac env.id=Hopper-v5 trainer.total_frames=1e5  any Gymnasium env
        rltrain env.id=my_envs.py:Warehouse +env.kwargs.size=5      an env in a local file
        rltrain -m +experiment=sac_pendulum seed=0,1,2              a sweep
        rltrain -m ... hydra/launcher=submitit_slurm                a sweep on Slurm; or ray, or joblib
        torchrun --nproc-per-node 2 --no-python rltrain ...         several learners

        rltrain list                  the experiments and config groups
        rltrain resume RUN            continue a run or a sweep that was stopped
        rltrain eval RUN              play a saved policy, or film it
        rltrain collect RUN ...       write a dataset, from its policy or its replay buffer
        rltrain export RUN            write a policy as ONNX or for torch.export
        rltrain report DIR...         compare runs, in a table and an HTML page
        rltrain tune ...              search for good settings
        rltrain ... --cfg job         print every setting instead of training
        rltrain ... --config-dir DIR  also use your own YAML files
        rltrain --hydra-help          Hydra's own flags

      Choose from a group with group=option, and change a setting with key=value:

      $APP_CONFIG_GROUPS
