# Collect in Ray actors, on this machine or a cluster (needs the ray extra).
kind: ray
frames_per_batch: null # over all envs; null: one step of each
init_random_frames: 0
address: null # HOST:PORT or auto to join a cluster; null: start a private Ray
num_workers: null # null: one for each env, and on a private Ray no more than the CPUs that the learner leaves
resources: # what each worker reserves (YAML only)
  CPU: 1
files: [] # data that the envs read, as paths or patterns; your code is sent anyway
max_lag: 1 # how many iterations old the workers' policy is; an on-policy loss makes it 0
max_restarts: 3 # how often each worker is replaced when it is lost
timeout: 60 # seconds on one step before a worker counts as lost
