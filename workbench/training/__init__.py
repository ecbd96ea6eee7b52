"""Environment → collector → replay → learner → run folder."""
