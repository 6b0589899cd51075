"""What is measured: the engines, other libraries, and the limits of the machine.

A new library is a subclass of `Contender`, and a line in `entry.PEERS`.
"""
