# No dataset: all frames come from the env.
_target_: null # or a function of your own that yields episodes, as file.py:name
