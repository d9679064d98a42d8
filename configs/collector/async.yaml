# Collect in worker processes, with copies of the policy, while the learner trains.
kind: async
frames_per_batch: null # over all envs; null: one step of each
init_random_frames: 0
num_workers: null # null: one for each CPU that the learner leaves, and at most one for each env
max_lag: 1 # how many iterations old the workers' policy is; an on-policy loss makes it 0
timeout: 60 # seconds on one step before a worker counts as stuck
start_method: auto # auto, fork or spawn
