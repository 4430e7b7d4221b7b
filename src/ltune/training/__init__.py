"""One `fit`: the Trainer, its callbacks, signals and ranks."""
