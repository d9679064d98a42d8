"""From a saved policy to one file that runs without rltrain."""
