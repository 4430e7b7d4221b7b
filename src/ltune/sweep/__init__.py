"""`ltune sweep`: trials of one config under other settings, of which the better half goes on in each round."""
