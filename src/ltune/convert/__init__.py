"""Other trainers' recipes."""
