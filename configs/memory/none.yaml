# The networks see one observation at a time.
_target_: null # or a cell of your own, as file.py:Class
