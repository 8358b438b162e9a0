"""What people see in a terminal, from a command or from Python."""
