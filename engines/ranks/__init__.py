"""How the ranks of a job agree, by typed messages through their key-value store."""
