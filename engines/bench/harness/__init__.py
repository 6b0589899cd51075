"""What every benchmark is made of: ranks, rounds, states, meters and reports. It knows no contender."""
