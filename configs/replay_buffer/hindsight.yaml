# For goal envs: the latest frames, most of them sampled with a goal that their episode did reach.
kind: hindsight
size: 1_000_000 # frames
n_step: 1 # the rewards summed before bootstrapping
storage: memory # or memmap, in a file on disk
scratch_dir: null # where memmap keeps its file; null: the temporary folder
strategy: future # whose achieved goal a frame gets: a future frame's, the final one's, or any of the episode's
relabel_share: 0.8 # of each batch; 0.8 is the paper's four new goals for each frame
success_ends_episode: null # for an env without compute_terminated; null: as its own episodes show
alpha: null # (YAML only) 0.6: prioritized too, with the keys of replay_buffer=prioritized
