"""What the commands share: reading their arguments, and talking to the terminal."""
