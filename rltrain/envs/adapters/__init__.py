"""A thin adapter to ``Simulator`` for each library of batched envs. Each is imported only when it is used."""
