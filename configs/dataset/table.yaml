# Your own log in CSV or Parquet. A row holds an observation, the action taken on it, and the reward that followed.
_target_: rltrain.datasets.read_table
path: ??? # a file, or a folder or glob of them
obs: ??? # a column, or a list of columns
action: ??? # likewise
reward: auto # a column; auto: the one that is called like this key, if there is one; null: none
episode: auto # the column that names each row's episode; without one, only flags and files end episodes
terminated: auto # the column that is true where a step reached a final state
truncated: auto # the column that is true where an episode was cut short
done: auto # the column that is true at either ending, which the time limit then tells apart
next_obs: null # columns like those of obs; null: the episode's next row
order: null # a column of steps or times by which an episode's rows are sorted; null: the file's order
decimal: auto # or point or comma, for a file in which 1,234 can be read in two ways
encoding: utf-8
share: null # of each batch, beside the frames that a collector brings; null: train on the dataset alone
validation: auto # the share of episodes held out for a validation loss; auto: 0.1 without env.id, and else 0
