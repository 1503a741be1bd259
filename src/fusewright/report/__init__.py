"""What the compiler did: explain, profile, the HTML page and the command line."""
