"""What is measured: the engines, other libraries, and the limits of the machine."""
